"""Compiling again when a Python value changes that a trace has taken for a constant."""
