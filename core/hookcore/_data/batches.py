"""Batches: arrays nested in tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Tensors


def map_batch(
    function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Apply `function` to each leaf of `batch`, keeping the containers' types and order."""
    kind = type(batch)
    if kind is tuple or kind is list:
        return kind([map_batch(function, item, is_leaf) for item in batch])
    if hasattr(kind, "shape") and hasattr(kind, "dtype") and not isinstance(batch, Mapping):
        return function(batch)
    if kind is not dict and is_leaf is not None and is_leaf(batch):
        return function(batch)
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return tuple.__new__(kind, [map_batch(function, item, is_leaf) for item in batch])
    if isinstance(batch, Mapping):
        mapped = {key: map_batch(function, item, is_leaf) for key, item in batch.items()}
        if kind is dict or not isinstance(batch, MutableMapping):
            return mapped
        same_kind = copy.copy(batch)
        for key, item in mapped.items():
            same_kind[key] = item
        return same_kind
    if (fields := fields_of(batch)) is not None:
        same_kind = copy.copy(batch)
        for name, item in fields.items():  # round the guard of a frozen dataclass
            object.__setattr__(same_kind, name, map_batch(function, item, is_leaf))
        return same_kind
    return function(batch)


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, an attrs class or a namespace; None for anything else."""
    kind = type(value)
    if hasattr(kind, "__dataclass_fields__"):
        names = [it.name for it in dataclasses.fields(value)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [it.name for it in kind.__attrs_attrs__]
    else:
        return vars(value) if isinstance(value, SimpleNamespace) else None
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def on_host(value: Any, tensors: Tensors) -> Any:
    """`value` with NumPy copies in place of its native tensors."""
    return map_batch(lambda it: tensors.to_numpy(it) if tensors.is_tensor(it) else it, value)


def leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, tuple | list | Mapping):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from leaves(item)
    elif (fields := fields_of(batch)) is not None:
        yield from leaves(fields)
    else:
        yield batch


def contents(batch: Any, is_array: Callable[[Any], bool], seen: dict[int, Any]) -> Iterator[Any]:
    """`leaves`, also of objects that move themselves or hold an array, such as a graph.

    Other objects stay shut: a tokenizer or a dataset is large, and no part of the batch.
    """
    for leaf in leaves(batch):
        if isinstance(leaf, str | bytes | int | float | type | ModuleType) or is_array(leaf):
            yield leaf
        elif id(leaf) not in seen:
            seen[id(leaf)] = leaf  # held, or another could get its id
            held = _attributes(leaf)
            is_open = hasattr(leaf, "to") or any(map(is_array, held))
            yield from contents(held, is_array, seen) if is_open else (leaf,)


def _attributes(value: Any) -> list[Any]:
    state = object.__getstate__(value)  # with slots, a pair
    parts = state if isinstance(state, tuple) else (state,)
    return [it for part in parts if part for it in part.values()]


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
