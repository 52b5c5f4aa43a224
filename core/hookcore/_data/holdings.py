"""Which of the things that a dataset holds are its data, and not its options or its tools."""

import array
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from hookcore._contracts.secrets import is_secret
from hookcore._data.batches import fields_of
from hookcore._data.objects import attributes_of, is_users_class, reachable
from hookcore._data.parts import parts_of

MOST_FIELDS = 16
"""A list or a dict that is no longer than this may be one record, or some options."""

_LONGEST_OPTION = 1024
_OF_THE_RUN = re.compile("cache|state_dict", re.IGNORECASE)
_WITH_CONTAINERS = ("builtins", "collections", "array", "types")
_SCALAR = str | bytes | int | float | None


def shape_of(value: Any) -> tuple[int, ...] | None:
    if not hasattr(type(value), "shape"):
        return None
    if hasattr(type(value), "is_nested") and value.is_nested:  # its rows differ
        return (value.size(0),)
    try:
        return tuple(map(int, value.shape))
    except (TypeError, ValueError, RuntimeError):  # it is lazy, or its file is closed
        return None


def is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range | deque | array.array) or bool(shape_of(value))


def items_of(column: Any) -> Iterator[Any]:
    """As they are stored: the `__iter__` of a subclass may shuffle, or load them."""
    if isinstance(column, list):
        return list.__iter__(column)
    if isinstance(column, tuple):
        return tuple.__iter__(column)
    return deque.__iter__(column) if isinstance(column, deque) else iter(column)


def has_rows(column: Any) -> bool:
    return any(map(is_column, islice(items_of(column), 1)))


def is_dataset(value: Any) -> bool:
    """Or a loader. A model or a tokenizer may have items too, but can be called."""
    kind = type(value)
    has_items = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    is_other = isinstance(value, str | bytes | dict | set | frozenset) or is_column(value)
    return has_items and not (is_other or hasattr(kind, "dtype") or callable(value))


def datasets_in(data: Any) -> list[Any]:
    """`parts_of(data)`, and the datasets and loaders that those hold under other names."""
    parts = parts_of(data)
    held = Holdings(only_looks=True).holders(parts)[len(parts) :]
    return parts + [it for _, it in held if is_dataset(it)]


class Holdings:
    """It follows datasets, dicts, records and the user's objects, under any name and at any depth.

    It enters each of them once, however often it is asked.
    """

    def __init__(self, *, only_looks: bool = False) -> None:
        """With `only_looks` it asks nothing for its length or its items, which may have effects."""
        self._only_looks = only_looks
        self._entered: dict[int, Any] = {}  # held, or others could get their ids
        self._sample_counts: set[int] = set()

    def holders(self, parts: Iterable[Any]) -> list[tuple[str, Any]]:
        """`parts` and what they hold, each with a name such as "Augmented.subset.dataset"."""
        roots = [it for it in parts if id(it) not in self._entered]
        self._entered |= {id(it): it for it in roots}
        for root in () if self._only_looks else roots:
            with suppress(TypeError, NotImplementedError, ValueError, RuntimeError, OverflowError):
                self._sample_counts.add(len(root))
        found = [(type(it).__name__, it) for it in roots]
        for path, holder in reachable(roots, lambda _: True, links=self._links):
            if id(holder) not in self._entered:
                self._entered[id(holder)] = holder
                index, _, rest = path.partition(".")
                found.append((f"{type(roots[int(index)]).__name__}.{rest}", holder))
        return found

    def columns(self, parts: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        """The arrays, lists, tables and long texts, by name."""
        for path, holder in self.holders(parts):
            if is_column(holder):
                yield path, holder
                continue
            held = self._held_by(holder)
            # Beside options, a short list is one of them, such as the numbers of the GPUs.
            is_all_data = is_dataset(holder) or all(map(is_column, held.values()))
            for name, value in held.items():
                if (data := self._data_in(name, value, is_all_data=is_all_data)) is not None:
                    yield f"{path}.{name}", data

    def _data_in(self, name: object, value: Any, *, is_all_data: bool) -> Any:
        if isinstance(value, dict):
            return self._lookup_in(value)
        if isinstance(value, str | bytes | bytearray):
            return value if is_all_data and _is_corpus(name, value) else None
        if is_column(value) or isinstance(value, set | frozenset):
            return value if is_all_data or _has_arrays(value) or self._is_long(value) else None
        return None

    def _links(self, holder: Any) -> Iterator[tuple[object, Any]]:
        for name, value in self._held_by(holder).items():
            if id(value) not in self._entered and self._is_holder(value):
                yield name, value

    def _is_holder(self, value: Any) -> bool:
        if isinstance(value, dict):
            return not self._lookup_in(value)
        is_trainer = hasattr(type(value), "__hookcore_run__")
        if is_trainer or callable(value) or isinstance(value, Iterator) or is_column(value):
            return False
        return is_dataset(value) or fields_of(value) is not None or is_users_class(type(value))

    def _lookup_in(self, table: dict[Any, Any]) -> dict[Any, Any] | None:
        """Such as labels or records by a file's name, or a vocabulary. Options have mixed types."""
        is_environment = isinstance(dict.get(table, "PATH"), str)
        if is_environment or not self._is_long(table):
            return None
        kinds = {float if it is int else it for it in set(map(type, dict.values(table)))}
        if len(kinds - {type(None)}) == 1:
            return table
        records = {k: it for k, it in dict.items(table) if not isinstance(it, _SCALAR)}
        return records if len(records) > max(MOST_FIELDS, len(table) // 2) else None

    def _is_long(self, value: Any) -> bool:
        return len(value) > MOST_FIELDS or len(value) in self._sample_counts

    def _held_by(self, holder: Any) -> Mapping[Any, Any]:
        if is_column(holder):
            return {}
        held = attributes_of(holder)
        if isinstance(holder, dict):
            held = dict(dict.items(holder))
        elif isinstance(holder, Mapping) and not self._only_looks:  # an HDF5 file, for one
            with suppress(Exception):  # it is closed, or a config with a value left open
                held = dict(holder) if len(holder) <= MOST_FIELDS else held  # or it loads samples
        elif "num_workers" in held and "batch_sampler" in held:  # a loader only gives the order
            held = {"dataset": held.get("dataset")}
        return {k: it for k, it in held.items() if not (_OF_THE_RUN.search(str(k)) or _is_tool(it))}


def _is_tool(value: Any) -> bool:
    """Of the standard library, such as a manager's proxy; or a proxy that raises at any look."""
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _WITH_CONTAINERS:
        return True
    with suppress(Exception):
        return value.__class__ is not type(value)
    return True


def _has_arrays(column: Any) -> bool:
    if shape_of(column):
        return True
    return any(shape_of(it) or is_dataset(it) for it in islice(items_of(column), 1))


def _is_corpus(name: object, text: str | bytes | bytearray) -> bool:
    is_url = isinstance(text, str) and "://" in text[:16]  # its signature gets renewed
    return len(text) > _LONGEST_OPTION and not (is_url or is_secret(name, text))
