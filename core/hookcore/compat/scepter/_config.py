"""scepter's `Config`, and the templates of its hooks."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Collection, ItemsView, Iterator, Mapping
from pathlib import Path
from typing import Any

from hookcore import ConfigError
from hookcore._config.documents import located, read_document
from hookcore._config.scalars import Unquoted, is_blank, match, number_in, plain
from hookcore._config.templates import as_yaml, comment
from hookcore._contracts.errors import suggest
from hookcore.compat._view import NotProvided

_MOST_BASES = 32
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class Config:
    """Nested options, read as `cfg.KEY`, `cfg["KEY"]` or `cfg.get("KEY", default)`."""

    _values: dict[Any, Any]

    def __init__(
        self,
        cfg_dict: Mapping[str, Any] | None = None,
        load: bool = True,
        cfg_file: str | os.PathLike[str] | None = None,
        logger: Any = None,
    ) -> None:
        given = plain(read_config(cfg_file)) if load and cfg_file is not None else cfg_dict or {}
        vars(self)["_values"] = {key: _wrapped(value) for key, value in given.items()}

    def have(self, name: str) -> bool:
        return self._key(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(self._key(name), default)

    def set(self, name: str, value: Any) -> None:
        self._values[self._key(name) or name] = _wrapped(value)

    def pop(self, name: str) -> Any:
        return self._values.pop(self._key(name) or name)

    def items(self) -> ItemsView[str, Any]:
        return ItemsView(self._values)

    def get_dict(self) -> dict[str, Any]:
        return {key: _unwrapped(value) for key, value in self.items()}

    @property
    def cfg_dict(self) -> dict[str, Any]:
        return self.get_dict()

    def deep_copy(self) -> Config:
        return copy.deepcopy(self)

    def dump(self) -> str:
        return json.dumps(self.get_dict(), indent=2, default=str)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_values":  # asked by copy, before there are values
            raise AttributeError(name)
        if not self.have(name):
            raise NotProvided(f"The Config has no {name!r}.{suggest(name, map(str, self))}")
        return self.get(name)

    def __getitem__(self, name: str) -> Any:
        return self._values[self._key(name) or name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Config({self.get_dict()!r})"

    def _key(self, name: str) -> str | None:
        return name if name in self._values else match(name, self._values)

    __setattr__ = __setitem__ = set
    __contains__ = have


def _wrapped(value: Any) -> Any:
    if isinstance(value, dict):
        return Config(value)
    if isinstance(value, list):
        return [_wrapped(item) for item in value]
    # scepter reads a quoted exponent as a number too, and its hooks count on that.
    is_exponent = isinstance(value, str) and re.fullmatch(r"[0-9.]+e-[0-9]+", value)
    return number_in(value) or value if is_exponent else value


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list):
        return [_unwrapped(item) for item in value]
    return value.get_dict() if isinstance(value, Config) else value


def read_config(path: str | os.PathLike[str], seen: list[Path] | None = None) -> dict[str, Any]:
    """A file laid over its `_BASE` files, with each `${VARIABLE}` replaced."""
    seen = [] if seen is None else seen
    seen.append(Path(path))
    document = _expanded(read_document(path))
    with located(os.fspath(path)):
        if not isinstance(document, dict):
            raise ConfigError("It must be a mapping, with sections such as SOLVER.")
        merged: dict[str, Any] = {}
        for key in ("_BASE", "_BASE_RUN", "_BASE_MODEL"):
            if key in document:
                if len(seen) > _MOST_BASES:
                    raise ConfigError(f"Its {key} files form a circle, or number over 32.")
                base = Path(path).expanduser().parent / str(document.pop(key))
                merged = _laid_over(merged, read_config(base, seen))
    return _laid_over(merged, document)


def _laid_over(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in own if isinstance(own[key], dict) and isinstance(base.get(key), dict)}
    return base | own | {key: _laid_over(base[key], own[key]) for key in both}


def _expanded(value: Any) -> Any:
    if isinstance(value, Unquoted):
        return Unquoted(_VARIABLE.sub(lambda it: os.environ.get(it[1], it[0]), value))
    if isinstance(value, dict):
        return {key: _expanded(item) for key, item in value.items()}
    return [_expanded(it) for it in value if not is_blank(it)] if isinstance(value, list) else value


def dict_to_yaml(
    module_name: str,
    name: str,
    json_config: Any,
    set_name: bool = False,
    exclude_keys: Collection[str] = (),
) -> str:
    """A YAML template from a `para_dict`: `{KEY: {"value": ..., "description": ...}}`.

    Given as a list, it becomes a list under `module_name`.
    """
    is_list = isinstance(json_config, list)
    lines = [f"{module_name}:"]
    for options in json_config if is_list else [json_config]:
        indent = "    " if is_list else "  "
        lines += ["  -"] * is_list + [f"{indent}NAME: {as_yaml(name)}"] * set_name
        kept = {key: it for key, it in options.items() if key not in exclude_keys}
        lines += _template_lines(kept, indent)
    return "\n".join(lines) + "\n"


def _template_lines(options: Mapping[str, Any], indent: str) -> Iterator[str]:
    for key, option in options.items():
        if isinstance(option, Mapping) and "value" not in option:
            yield f"{indent}{key}:"
            yield from _template_lines(option, f"{indent}  ")
            continue
        described = option if isinstance(option, Mapping) else {"value": option}
        yield from comment(str(described.get("description", "")), indent)
        text = None if described["value"] is None else as_yaml(described["value"])
        yield f"{indent}# {key}:" if text is None else f"{indent}{key}: {text}"
