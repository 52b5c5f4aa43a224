"""Hooks for experiment trackers."""
