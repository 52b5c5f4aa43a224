"""The steps of a run, and the two callers of them: the trainer's loops and `Driver`."""
