"""Hooks inside `paddle.Model`."""
