"""The options of a system's stock hook, as they are carried over to one of ours."""

import os
from collections.abc import Mapping
from typing import Any

from hookcore import ConfigError
from hookcore._config.arguments import convert, is_left_out
from hookcore._config.documents import located, read_document
from hookcore._config.scalars import is_empty, lookup, match, unknown
from hookcore._config.signatures import REQUIRED, Option
from hookcore._contracts.errors import suggest, warn


def document_of(given: Any, read: Any = read_document) -> tuple[Any, str]:
    """The contents of a file, a dict or either system's `Config`, and its name for messages."""
    if isinstance(given, str | os.PathLike):
        return read(given), os.fspath(given)
    if not isinstance(document := _as_plain_data(given), dict):
        raise ConfigError(f"load_hooks takes a path, a dict or a Config, not {given!r:.100}.")
    return document, "The configuration"


def _as_plain_data(value: Any) -> Any:
    for method in ("to_dict", "get_dict"):
        if hasattr(type(value), method):
            return _as_plain_data(dict(getattr(value, method)()))
    if isinstance(value, Mapping):
        return {key: _as_plain_data(it) for key, it in value.items()}
    return [_as_plain_data(it) for it in value] if isinstance(value, list | tuple) else value


def section(document: Any, *path: str) -> Any:
    """What is under nested keys, in any letter case; None if one is missing."""
    for depth, name in enumerate(path):
        if is_empty(document):
            return None
        if not isinstance(document, Mapping):
            raise ConfigError(f"{'.'.join(path[:depth]) or 'The top level'} must be a mapping.")
        document = document.get(lookup(document, name))
    return None if is_empty(document) and document != {} else document


def not_provided(option: str, advice: str) -> ConfigError:
    return ConfigError(f"hookcore does not provide the option {option!r}. {advice}")


class Options:
    """An entry's options. One that nothing has asked for is refused by `finish`."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping):
            raise ConfigError(f"Its options must be a mapping, not {given!r:.100}.")
        self._given = given
        self._known: dict[str, None] = {}

    def take(self, name: str, kinds: str, default: Any = REQUIRED) -> Any:
        """The value of `name`, as one of the types `kinds`, such as "int float"."""
        self._known[name] = None
        key = lookup(self._given, name)
        option = Option(name, frozenset(kinds.split()))
        if key is None or is_left_out(self._given[key], option):
            if default is REQUIRED:
                raise ConfigError(f"The option {name!r} is required.")
            return default
        return convert(self._given[key], option, {})

    def choice(self, name: str, *choices: str) -> str:
        """One of `choices`; the first is the default."""
        value = self.take(name, "str", choices[0])
        found = match(value, choices)
        if found is None:
            with located(name):
                raise unknown("value", value, choices)
        return found

    def ignore(self, *names: str) -> None:
        """Accept options that change nothing of substance here."""
        self._known.update(dict.fromkeys(names))

    def refuse(self, name: str, advice: str, *, unless: tuple[Any, ...] = ()) -> None:
        """Refuse an option that we do not provide, except with a value that asks for nothing."""
        value = self.take(name, "bool int float str list dict", None)
        if value not in (None, "", *unless):
            raise not_provided(name, advice)

    def finish(self, ignored_by: str | None = None) -> None:
        """With `ignored_by`, the system that takes any option, an unknown one gets a warning."""
        for key in self._given:
            if match(key, self._known) is not None:
                continue
            if ignored_by is None:
                raise unknown("option", key, self._known)
            hint = suggest(str(key), self._known)
            warn(f"The option {key!r} has no effect, here or in {ignored_by}.{hint}")
