"""`Trainer(config=...)`: plain data that says which experiment this is."""

import argparse
import dataclasses
import enum
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.secrets import MASK, secrets_in, without_secrets

Config = dict[str, Any]
Key = tuple[str, ...]

RUN_CONFIG = "run-config.json"


def plain_config(config: Any) -> Config | None:
    """A copy as JSON would give it back, so that it equals a checkpoint's, with secrets masked."""
    if config is None:
        return None
    try:
        plain = without_secrets(_as_json(config))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"config must be plain data: {error}.") from None
    if not isinstance(plain, dict):
        raise ConfigError(f"config must be a dict of settings, not a {type(config).__name__}.")
    return plain


def secrets_of(config: Any) -> frozenset[str]:
    """What `plain_config` has masked. They stay in memory, to be kept out of recorded messages."""
    return secrets_in(_as_json(config))


def _as_json(config: Any) -> Any:
    return json.loads(json.dumps(config, default=_plain))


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


def stored_config(path: Path) -> Config | None:
    """What `run-config.json` holds; None if it is missing or damaged. Format 2 masked nothing."""
    with suppress(OSError, ValueError, RecursionError):
        return plain_config(json.loads(path.read_bytes()))
    return None


def _settings(config: Mapping[str, Any], path: Key = ()) -> Iterator[tuple[Key, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _settings(value, (*path, str(key)))
        else:
            yield (*path, str(key)), value


def _names(paths: Iterable[Key]) -> dict[Key, str]:
    """Dotted names. Where two would be alike, keys that have a dot of their own are quoted."""
    names = {path: ".".join(path) for path in paths}
    uses = Counter(names.values())
    return {
        path: name if uses[name] == 1 else ".".join(repr(it) if "." in it else it for it in path)
        for path, name in names.items()
    }


def flattened(config: Mapping[str, Any], prefix: str = "") -> Config:
    """Flatten nested settings into dotted names."""
    settings = dict(_settings(config))
    return {prefix + name: settings[path] for path, name in _names(settings).items()}


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Secrets are neither compared nor shown."""
    old, new = (dict(_settings(without_secrets(it))) for it in (before, now))

    def shown(config: dict[Key, Any], path: Key) -> str:
        return f"{config[path]!r:.80}" if path in config else "not set"

    def is_same(path: Key) -> bool:  # as text too, for NaN
        one, other = old.get(path, ...), new.get(path, ...)
        return MASK in (one, other) or one == other or repr(one) == repr(other)

    return [
        f"{name} was {shown(old, path)} and is {shown(new, path)}"
        for path, name in _names(old | new).items()
        if not is_same(path)
    ]
