"""What samplers and datasets carry from one epoch to the next: counters, and shuffled lists."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hookcore._data.holdings import datasets_in, is_dataset
from hookcore._data.objects import attributes_of
from hookcore._data.parts import parts_of

_UNMOVED = ()
_LONGEST_ARRAY = 1 << 25
"""A dataset's longer array of integers holds tokens and no indices, and is too large to copy."""


@dataclass
class _Past:
    originals: dict[str, Any] = field(default_factory=dict)
    """A copy of each list in the order in which it was first seen."""
    changing: set[str] = field(default_factory=set)
    """The attributes that have changed during a `fit`. The others are the script's to set."""


_PASTS: dict[int, _Past] = {}
"""By a part's id, while it lives: a later `fit` meets its lists as the last one has left them."""


class _Part(NamedTuple):
    holder: Any
    is_sampler: bool
    past: _Past


class Carried:
    """A list is saved as the places that its items had at first, so it may hold anything."""

    def __init__(self, data: Any) -> None:
        self._parts = list(_parts_in(data))
        self._at_first: dict[str, Any] = {}
        for key, part, name, items in self._lists():
            if (places := _places(part.past.originals.get(name), items)) is None:
                part.past.originals[name], places = items.copy(), _UNMOVED
            self._at_first[key] = places

    def state(self) -> dict[str, Any]:
        """It takes time in proportion to the lists."""
        values = {}
        for key, part, name, number in self._numbers():
            values[key] = number
            if self._at_first.setdefault(key, number) != number:  # as `before_run` has left it
                part.past.changing.add(name)
        for key, part, name, items in self._lists():
            if (places := _places(part.past.originals.get(name), items)) is None:
                part.past.originals.pop(name, None)  # it may be a shard whose memory is wanted
            elif places is not _UNMOVED:
                values[key] = places
                if not _is_equal(places, self._at_first.get(key)):
                    part.past.changing.add(name)
        changing = (f"{at}.{it}" for at, own in enumerate(self._parts) for it in own.past.changing)
        return {"values": values, "changing": sorted(changing)}

    def load(self, state: Mapping[str, Any] | None) -> None:
        if state is None:
            return
        values, changing = state["values"], set(state["changing"])
        for key, part, name, _ in self._numbers():
            if key in values and (key in changing or name in part.past.changing):
                part.past.changing.add(name)
                object.__setattr__(part.holder, name, values[key])
        for key, part, name, items in self._lists():
            original: Any = part.past.originals.get(name)
            places = values.get(key, range(len(items)))
            is_changing = key in changing or name in part.past.changing
            if is_changing and len(places) == len(items) and _places(original, items) is not None:
                part.past.changing.add(name)
                items[:] = [original[at] for at in places]

    def _numbers(self) -> Iterator[tuple[str, _Part, str, Any]]:
        for at, part in enumerate(self._parts):
            if hasattr(type(part.holder), "__iter__"):
                for name, value in attributes_of(part.holder).items():
                    if type(value) in (int, float):
                        yield f"{at}.{name}", part, name, value

    def _lists(self) -> Iterator[tuple[str, _Part, str, Any]]:
        for at, part in enumerate(self._parts):
            held = list(attributes_of(part.holder).items())
            for name, value in held:  # which grows by a sampler's buckets
                if _is_list(value, is_sampler=part.is_sampler):
                    yield f"{at}.{name}", part, name, value
                if part.is_sampler and "." not in name and name not in ("dataset", "data_source"):
                    buckets = _buckets(part.past.originals.get(name, value))
                    held += [(f"{name}.{key}", it) for key, it in buckets]


def _parts_in(data: Any) -> Iterator[_Part]:
    """Without those that save their own state."""
    holders = datasets_in(data)
    samplers = [it for own in holders for it in parts_of(own, ["batch_sampler", "sampler"])[1:]]
    for key, holder in {id(it): it for it in [*holders, *samplers]}.items():
        if is_dataset(holder) and not hasattr(holder, "state_dict"):
            past = _PASTS.get(key, _Past())
            if key not in _PASTS:
                with suppress(TypeError):  # it has slots, and none for weak references
                    weakref.finalize(holder, _PASTS.pop, key)
                    _PASTS[key] = past
            yield _Part(holder, any(holder is it for it in samplers), past)


def _is_list(value: Any, *, is_sampler: bool) -> bool:
    import numpy as np

    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        return value.flags.writeable and (is_sampler or len(value) <= _LONGEST_ARRAY)
    return type(value) is list


def _buckets(value: Any) -> list[tuple[Any, Any]]:
    """The items of a list or a dict of lists."""
    if not (isinstance(value, list | dict) and value):
        return []
    first = next(iter(value.values())) if isinstance(value, dict) else value[0]
    if not _is_list(first, is_sampler=True):
        return []
    return list(value.items() if isinstance(value, dict) else enumerate(value))


def _places(original: Any, items: Any) -> Any:
    """Where each item is in `original`. `_UNMOVED` if all are in place; None if they are others."""
    import numpy as np

    if type(original) is not type(items) or len(original) != len(items):
        return None
    if _is_equal(original, items):
        return _UNMOVED
    before, now = _keys(original), _keys(items)
    places = np.empty(len(items), np.min_scalar_type(len(items)))
    places[np.argsort(now, kind="stable")] = np.argsort(before, kind="stable")
    return places if np.array_equal(before[places], now) else None


def _is_equal(one: Any, other: Any) -> bool:
    import numpy as np

    return all(map(operator.is_, one, other)) if type(one) is list else np.array_equal(one, other)


def _keys(items: Any) -> Any:
    import numpy as np

    if not isinstance(items, list):
        return items
    is_numbers = set(map(type, items)) == {int}
    return np.array(items) if is_numbers else np.fromiter(map(id, items), np.uint64, len(items))
