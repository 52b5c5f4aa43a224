"""Hooks inside the auto-parallel Engine."""
