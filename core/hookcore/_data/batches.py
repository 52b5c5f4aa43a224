"""Batches: arrays nested in tuples, lists and dicts."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Tensors


def map_batch(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to each leaf of `batch`, keeping the containers' types and order."""
    kind = type(batch)
    if kind is tuple or kind is list:
        return kind([map_batch(function, item) for item in batch])
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return kind(*[map_batch(function, item) for item in batch])
    if isinstance(batch, Mapping):
        mapped = {key: map_batch(function, item) for key, item in batch.items()}
        if kind is dict or not isinstance(batch, MutableMapping):
            return mapped
        same_kind = copy.copy(batch)
        for key, item in mapped.items():
            same_kind[key] = item
        return same_kind
    return function(batch)


def on_host(value: Any, tensors: Tensors) -> Any:
    """`value` with NumPy copies in place of its native tensors."""
    return map_batch(lambda it: tensors.to_numpy(it) if tensors.is_tensor(it) else it, value)


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, tuple | list | Mapping):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(item)
    else:
        yield batch


def leading_size(batch: Any) -> int:
    """The number of samples: the first axis of the first array, or else 1."""
    try:
        shape = batch[0].shape if type(batch) in (tuple, list) else batch.shape
        return int(shape[0])
    except (AttributeError, IndexError, TypeError):
        pass
    for leaf in leaves(batch):
        if len(shape := getattr(leaf, "shape", ())):
            return int(shape[0])
    is_texts = isinstance(batch, list) and batch and isinstance(batch[0], str)
    return len(batch) if is_texts else 1


def fingerprint(batch: Any, tensors: Tensors) -> int | None:
    """A checksum of a batch's contents; None if nothing in it can be read."""
    checksum = None
    for leaf in leaves(batch):
        value = tensors.to_numpy(leaf) if tensors.is_tensor(leaf) else leaf
        if isinstance(value, str | bytes | int | float):
            checksum = zlib.crc32(repr(value).encode(), checksum or 0)
        elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
            checksum = zlib.crc32(value.tobytes(), checksum or 0)
    return checksum
