"""Helpers for checking a hook's options, with the same messages as the built-in hooks."""

from hookcore._contracts.config import flattened
from hookcore._contracts.errors import abridge, one_of, real_number, suggest, warn, whole_number

__all__ = ["abridge", "flattened", "one_of", "real_number", "suggest", "warn", "whole_number"]
