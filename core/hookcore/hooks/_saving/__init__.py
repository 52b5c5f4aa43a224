"""Hooks that save checkpoints and weights."""
