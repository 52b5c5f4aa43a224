"""Hooks that look into a run."""
