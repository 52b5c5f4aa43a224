"""Hooks by name, and lists of them from YAML, JSON or TOML."""

from hookcore._config.building import build_hooks
from hookcore._config.registry import HOOKS

__all__ = ["HOOKS", "build_hooks"]
