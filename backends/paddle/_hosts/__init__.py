"""Hooks inside Paddle's own trainers, and Paddle's callbacks as hooks."""
