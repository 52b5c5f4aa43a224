"""Hooks that evaluate and predict."""
