"""What hookcore's own loop does with the update, the data and the checkpoints."""
