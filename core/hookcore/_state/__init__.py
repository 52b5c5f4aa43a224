"""The owners of a run's state. They know of no hook and no file."""
