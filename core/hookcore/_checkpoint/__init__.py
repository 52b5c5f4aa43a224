"""Checkpoints: their format, their folder, and saving and restoring a run."""
