"""`trainer.cfg`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hookcore.compat._view import NotProvided


class Config(dict[str, Any]):
    """Nested options, read as `cfg.train.hooks`, `cfg["task"]` or `cfg.safe_get("a.b[0]")`."""

    def __init__(self, cfg_dict: Mapping[str, Any] | None = None) -> None:
        super().__init__({key: _wrapped(it) for key, it in (cfg_dict or {}).items()})

    def safe_get(self, key_chain: str, default: Any = None, type_field: str = "type") -> Any:
        """In a list, a name finds the entry of that type."""
        found: Any = self
        try:
            for key, index in re.findall(r"([^.\[\]]+)|\[(-?\d+)\]", key_chain):
                if key and isinstance(found, list):
                    found = next(it for it in found if it[type_field] == key)
                else:
                    found = found[key or int(index)]
        except (LookupError, TypeError, StopIteration):
            return default
        return found

    def to_dict(self) -> dict[str, Any]:
        return {key: _unwrapped(it) for key, it in self.items()}

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise NotProvided(
                f"The configuration has no {name!r} there. A hook gets it from load_hooks, or from "
                "hookcore.compat.provide(cfg=...)."
            )
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = _wrapped(value)


def _wrapped(value: Any) -> Any:
    if isinstance(value, list):
        return [_wrapped(it) for it in value]
    return Config(value) if isinstance(value, Mapping) else value


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list):
        return [_unwrapped(it) for it in value]
    return value.to_dict() if isinstance(value, Config) else value
