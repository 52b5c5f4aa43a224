"""YAML from the parser's events, so that no tag builds an object and limits act at once."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from hookcore._config.faults import DEEPEST, NO_BREAK_SPACES, TOO_DEEP, duplicate, invalid
from hookcore._config.scalars import Unquoted, is_empty
from hookcore._contracts.errors import ConfigError

_MOST_REPEATED = 100_000
_STANDARD = "tag:yaml.org,2002:"
_READ_BY_LOOKS = {f"{_STANDARD}{it}" for it in ("int", "float", "bool", "null")}
_TAGS = {None, "!", *_READ_BY_LOOKS, *(f"{_STANDARD}{it}" for it in ("str", "seq", "map"))}


def parse(text: str) -> Any:
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(events)
    try:
        found = [
            builder.value(next(events), 0)
            for event in events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except (yaml.YAMLError, UnicodeError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        if "nesting depth" in problem:  # the scanner reads ahead, and has a limit of its own
            raise ConfigError(TOO_DEEP) from None
        hint = " Indent with spaces, not tabs." if "\t" in text else ""
        raise invalid("YAML", text, problem, hint) from None
    documents = [it for it in found if not is_empty(it)]
    if len(documents) > 1:
        raise ConfigError("It holds several YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._size = 0
        self._repeated = 0

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._aliased(event)
        if event.tag not in _TAGS:
            tag = event.tag.replace(_STANDARD, "!!")
            raise _at(event, f"The tag {tag} is not allowed: a configuration never runs code.")
        start, self._size = self._size, self._size + 1
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_unquoted = event.tag in _READ_BY_LOOKS or not (event.style or event.tag)
            # YAML takes them for letters: an option so indented would become a top-level key.
            if not event.style and re.search(r"(^|^-|:)\xa0", event.value):
                raise _at(event, NO_BREAK_SPACES)
            value = Unquoted(event.value) if is_unquoted else event.value
            self._size += len(value) // 100
        elif depth == DEEPEST:
            raise _at(event, TOO_DEEP)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self._children()]
        else:
            value = self._mapping(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = (value, self._size - start)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _aliased(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise _at(event, f"The alias *{event.anchor} has no complete anchor before it.")
        value, size = self._anchors[event.anchor]
        self._size += size
        self._repeated += size
        if self._repeated > _MOST_REPEATED:
            raise _at(event, f"Its aliases expand to more than {_MOST_REPEATED} values.")
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._children():
            key, value = self.value(event, depth), self.value(next(self._events), depth)
            if not isinstance(key, str):
                raise _at(event, "A key must be a name, not a list or a mapping.")
            if key in own:
                raise _at(event, duplicate(key))
            if key != "<<":
                own[str(key)] = value
                continue
            for base in reversed(value) if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise _at(event, "Only mappings can be merged with <<.")
                merged.update(base)
        return merged | own


def _at(event: Any, problem: str) -> ConfigError:
    return ConfigError(f"line {event.start_mark.line + 1}: {problem}")
