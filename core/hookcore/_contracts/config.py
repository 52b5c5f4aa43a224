"""`Trainer(config=...)`: plain data that says which experiment this is."""

import argparse
import dataclasses
import enum
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from hookcore._contracts.errors import ConfigError

Config = dict[str, Any]


def plain_config(config: Any) -> Config | None:
    """A copy as JSON would give it back, so that it equals a checkpoint's."""
    if config is None:
        return None
    try:
        plain = json.loads(json.dumps(config, default=_plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"config must be plain data: {error}.") from None
    if not isinstance(plain, dict):
        raise ConfigError(f"config must be a dict of settings, not {config!r:.100}.")
    return plain


def _plain(value: Any) -> Any:
    if isinstance(value, argparse.Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}; give its name or its numbers instead")


def flattened(config: Mapping[str, Any], prefix: str = "") -> Config:
    """Nested settings under dotted names."""
    flat: Config = {}
    for key, value in config.items():
        is_nested = isinstance(value, Mapping) and value
        flat |= flattened(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    old, new = flattened(before), flattened(now)

    def shown(config: Config, key: str) -> str:
        return f"{config[key]!r:.80}" if key in config else "not set"

    def is_same(key: str) -> bool:  # as text too, for NaN
        return (
            key in old
            and key in new
            and (old[key] == new[key] or str(old[key]) == str(new[key]) == "nan")
        )

    return [
        f"{it} was {shown(old, it)} and is {shown(new, it)}" for it in old | new if not is_same(it)
    ]
