"""Hooks that report metrics."""
