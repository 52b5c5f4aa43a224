"""Noticing that a value has changed which a trace has taken for a constant."""

from __future__ import annotations

import array
import copy
import numbers
import operator
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

PLAIN = (numbers.Number, np.generic, str, bytes, type(None))
COMPARABLE = (dict, list, deque, set, bytearray, array.array)
MISSING = object()

Getter = Callable[[Any], Any]


class _Identity:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


def fetched(get: Getter, key: Any) -> Any:
    try:
        return get(key)
    except Exception:  # a proxy may raise anything
        return MISSING


class Watch:
    """Places, each read as `get(key)`. They are kept in columns, since each step checks them."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._getters: list[Getter] = []
        self._keys: list[Any] = []
        self._seen: list[Any] = []

    def add(self, name: str, get: Getter, key: Any) -> None:
        value = fetched(get, key)
        if value is MISSING:
            get = partial(fetched, get)
        self._append(name, get, key, value if isinstance(value, PLAIN) else _Identity(value))

    def add_all(self, name: str, container: Any) -> None:
        """One of `COMPARABLE` that holds only plain values. It is compared with a copy at once."""
        self._append(name, lambda it: it, container, copy.copy(container))

    def _append(self, name: str, get: Getter, key: Any, seen: Any) -> None:
        self.names.append(name)
        self._getters.append(get)
        self._keys.append(key)
        self._seen.append(seen)

    def has_changed(self) -> bool:
        try:
            return self._seen != list(map(operator.call, self._getters, self._keys))
        except Exception:  # a place is gone, or a number has become an array
            return True

    def settle(self, survey_again: Callable[[], Watch]) -> None:
        """After a trace. What the function changes itself is no setting, unless it has only filled
        an empty place, as a default or a cache does."""
        filled = {k for k, it in zip(self.names, self._seen, strict=True) if not _is_empty(it)}
        if not (changed := set(self.drop_changed())):
            return
        ignored = changed & filled
        for place in survey_again().places():
            if place[0] not in ignored:
                self._append(*place)

    def places(self) -> Iterator[tuple[str, Getter, Any, Any]]:
        return zip(self.names, self._getters, self._keys, self._seen, strict=True)

    def drop_changed(self) -> list[str]:
        """Return the names of the places that have changed. A container is copied again, and any
        other is watched no longer."""
        same = list(map(_is_same, self._seen, map(fetched, self._getters, self._keys)))
        changed = list(compress(self.names, map(operator.not_, same)))
        for at, seen in enumerate(self._seen):
            if isinstance(seen, COMPARABLE) and not same[at]:
                self._seen[at], same[at] = copy.copy(self._keys[at]), True
        columns: tuple[list[Any], ...] = (self.names, self._getters, self._keys, self._seen)
        for column in columns:
            column[:] = compress(column, same)
        return changed


def _is_empty(seen: Any) -> bool:
    return seen is None or (isinstance(seen, _Identity) and seen.value is MISSING)


def _is_same(seen: Any, now: Any) -> bool:
    try:
        return seen is now or bool(seen == now)
    except Exception:  # a number has become an array
        return False
