"""Sharded arrays that stay in their checkpoint until they replace the live ones.

Read all at once, a process's shards would be in memory twice.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax

from hookcore.backends.jax._model.structure import is_key

_GROUPS = 8
_LEAST_BYTES = 16 * 2**20  # each read costs orbax some milliseconds


@dataclass(frozen=True)
class Unread:
    key: str
    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[list[str]], dict[str, Any]]
    """Gives the arrays of some keys. It is the same for all of one file."""

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


def in_groups(values: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    """`values` as arrays, some at a time. Pop each, and let go of what it replaces."""
    unread = {name: it for name, it in values.items() if isinstance(it, Unread)}
    yield {name: it for name, it in values.items() if name not in unread}
    most = max(_LEAST_BYTES, sum(it.nbytes for it in unread.values()) // _GROUPS)
    group: dict[Any, Unread] = {}
    size = 0
    for left, (name, value) in zip(range(len(unread))[::-1], unread.items(), strict=True):
        group[name], size = value, size + value.nbytes
        if size >= most or not left:
            _return_free_memory()
            arrays = value.read([it.key for it in group.values()])
            yield {name: arrays.pop(it.key) for name, it in group.items()}
            group, size = {}, 0


def replace_each(arrays: list[Any], copy: Callable[[Any], Any]) -> None:
    """In place, so that a large one is gone before the next is copied."""
    size = _LEAST_BYTES * any(getattr(it, "size", 0) > 2**18 for it in arrays)
    for at in range(len(arrays)):
        if size >= _LEAST_BYTES:
            _return_free_memory()
            size = 0
        arrays[at] = jax.block_until_ready(copy(arrays[at]))
        size += 0 if is_key(arrays[at]) else arrays[at].nbytes


def _return_free_memory() -> None:
    """glibc seldom reuses the place of an aligned block for the next, and keeps both."""
    with suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def as_array(value: Any) -> Any:
    return value.read([value.key])[value.key] if isinstance(value, Unread) else value
