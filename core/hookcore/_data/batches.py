"""Batches: arrays nested in tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from hookcore._data.objects import attributes_of

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Tensors

_MOST_AS_DENSE = 1 << 28
"""Checkpoints hold the `fingerprint` of a sparse tensor's dense form, where that fits."""


def children(node: Any) -> Collection[Any] | None:
    """What a container of a batch holds, in order; None for a leaf."""
    if isinstance(node, tuple | list):
        return node
    if isinstance(node, Mapping):
        return list(node.values())
    fields = fields_of(node)
    return None if fields is None else fields.values()


def rebuild(node: Any, items: list[Any]) -> Any:
    """A container like `node`, with `items` as `children`. A read-only mapping gives a dict."""
    kind = type(node)
    if isinstance(node, tuple):
        try:
            same_kind = tuple.__new__(kind, items)
        except TypeError:  # a type from C, such as a shape or the result of torch.max
            return kind(items)
        getattr(same_kind, "__dict__", {}).update(getattr(node, "__dict__", {}))
        return same_kind
    if kind is dict or (isinstance(node, Mapping) and not isinstance(node, MutableMapping)):
        return dict(zip(node, items, strict=True))
    same_kind = copy.copy(node)
    if isinstance(node, list):
        same_kind[:] = items
    elif isinstance(node, Mapping):
        for key, item in zip(list(node.keys()), items, strict=True):
            same_kind[key] = item
    else:
        for name, item in zip(fields_of(node) or (), items, strict=True):
            object.__setattr__(same_kind, name, item)  # round the guard of a frozen dataclass
    return same_kind


def map_batch(
    function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Apply `function` to each leaf of `batch`, keeping the containers' types and order."""
    kind = type(batch)
    if kind is tuple or kind is list:
        return kind([map_batch(function, item, is_leaf) for item in batch])
    if kind is dict:
        return {key: map_batch(function, item, is_leaf) for key, item in batch.items()}
    is_array = hasattr(kind, "shape") and hasattr(kind, "dtype") and not isinstance(batch, Mapping)
    if is_array or (is_leaf is not None and is_leaf(batch)) or (inside := children(batch)) is None:
        return function(batch)
    return rebuild(batch, [map_batch(function, item, is_leaf) for item in inside])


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
    """What the containers of a batch hold, in order."""
    if (inside := children(batch)) is None:
        yield batch
    else:
        for item in inside:
            yield from leaves(item)


def contents(batch: Any, is_array: Callable[[Any], bool], seen: dict[int, Any]) -> Iterator[Any]:
    """`leaves`, also of objects that move themselves or hold an array, such as a graph.

    Other objects stay shut: a tokenizer or a dataset is large, and no part of the batch.
    """
    for leaf in leaves(batch):
        if isinstance(leaf, str | bytes | int | float | type | ModuleType) or is_array(leaf):
            yield leaf
        elif id(leaf) not in seen:
            seen[id(leaf)] = leaf  # held, or another could get its id
            held = list(attributes_of(leaf).values())
            is_open = hasattr(leaf, "to") or any(map(is_array, held))
            yield from contents(held, is_array, seen) if is_open else (leaf,)


def is_sparse(value: Any) -> bool:
    """Of PyTorch's tensors."""
    return hasattr(type(value), "layout") and str(value.layout).startswith("torch.sparse")


def stored_in(sparse: Any) -> tuple[Any, Any]:
    """Its indices and its values."""
    stored = sparse.to_sparse_coo().coalesce()
    return stored.indices(), stored.values()


def fingerprint(batch: Any, tensors: Tensors) -> int | None:
    """A checksum of a batch's contents; None if nothing in it can be read."""
    checksum = None
    for leaf in leaves(batch):
        if is_sparse(leaf) and math.prod(leaf.shape) > _MOST_AS_DENSE:
            leaf = stored_in(leaf)[1]
        value = tensors.to_numpy(leaf) if tensors.is_tensor(leaf) else leaf
        if isinstance(value, str | bytes | int | float):
            checksum = zlib.crc32(repr(value).encode(), checksum or 0)
        elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
            checksum = zlib.crc32(value.tobytes(), checksum or 0)
    return checksum
