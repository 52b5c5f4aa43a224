"""Batches and outputs in a form that `jit` can take."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from hookcore.engine import fields_of, leading_size

_SIZES = ("batch_size", "num_graphs")


@jax.tree_util.register_pytree_node_class
class _Box:
    """An object that is no pytree, such as a dataclass."""

    def __init__(self, label: Any, items: Any) -> None:
        self.label, self.items = label, items

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.items, self.label

    @classmethod
    def tree_unflatten(cls, label: Any, items: Any) -> _Box:
        return cls(label, items)

    def opened(self) -> Any:
        kind, names, sizes = self.label
        thing = kind.__new__(kind)
        for name, item in (*zip(names, map(unboxed, self.items), strict=True), *sizes):
            object.__setattr__(thing, name, item)  # round the guard of a frozen dataclass
        return thing


def is_numeric(leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufcV"
    return is_array or isinstance(leaf, jax.Array)


def is_traceable(batch: Any) -> bool:
    return all(is_numeric(it) or isinstance(it, numbers.Number) for it in jax.tree.leaves(batch))


def mapped(function: Callable[[Any], Any], tree: Any, is_leaf: Any = ()) -> Any:
    """`jax.tree.map`, but a dict keeps its order. `is_leaf` is a type."""
    if type(tree) is dict:
        return {key: mapped(function, item, is_leaf) for key, item in tree.items()}
    if isinstance(tree, is_leaf) or jax.tree_util.all_leaves([tree]):
        return function(tree)
    return jax.tree.map(
        lambda it: mapped(function, it, is_leaf), tree, is_leaf=lambda node: node is not tree
    )


def traceable(batch: Any) -> Any:
    """Other libraries' tensors become arrays, objects are boxed, and texts become None."""
    return mapped(_traceable_leaf, batch)


def _traceable_leaf(leaf: Any) -> Any:
    if is_numeric(leaf) or isinstance(leaf, numbers.Number):
        return leaf
    if isinstance(leaf, Mapping):  # such as a tokenizer's output
        return traceable(dict(leaf))
    if isinstance(leaf, list | tuple):  # a subclass, which JAX does not look into
        return traceable(list(leaf) if isinstance(leaf, list) else tuple(leaf))
    if hasattr(leaf, "__array__"):
        return array if is_numeric(array := np.asarray(leaf)) else None
    if (fields := fields_of(leaf)) is None:
        fields = getattr(leaf, "__dict__", {})
        if callable(leaf) or not any(hasattr(it, "__array__") for it in fields.values()):
            return None
    # A size that the batch states is its weight, so each value needs a trace of its own.
    sizes = {name: fields[name] for name in _SIZES if type(fields.get(name)) is int}
    rest = {name: traceable(it) for name, it in fields.items() if name not in sizes}
    return _Box((type(leaf), tuple(rest), tuple(sizes.items())), tuple(rest.values()))


def unboxed(tree: Any) -> Any:
    return mapped(lambda it: it.opened() if isinstance(it, _Box) else it, tree, _Box)


def size_of(batch: Any) -> int:
    """The number of samples in a traceable batch."""
    return leading_size(unboxed(batch))
