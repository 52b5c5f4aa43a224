"""Helpers for checking a hook's options, with the same messages as the built-in hooks."""

from hookcore._contracts.config import flattened
from hookcore._contracts.errors import (
    abridge,
    nowhere_to_write,
    one_of,
    printable,
    real_number,
    suggest,
    warn,
    whole_number,
)
from hookcore._contracts.secrets import without_secrets

__all__ = [
    "abridge",
    "flattened",
    "nowhere_to_write",
    "one_of",
    "printable",
    "real_number",
    "suggest",
    "warn",
    "whole_number",
    "without_secrets",
]
