"""Batches and outputs in a form that `jit` can take."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

import jax
import numpy as np

from hookcore._data.batches import fields_of, map_batch
from hookcore._data.sizes import leading_size
from hookcore.backends.jax._compiled.texts import Absent, Constant, Unreadable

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

    def opened(self, texts: Sequence[Any] | None) -> Any:
        kind, names, sizes = self.label
        thing = kind.__new__(kind)
        for name, item in (*zip(names, unboxed(self.items, texts), strict=True), *sizes):
            object.__setattr__(thing, name, item)  # round the guard of a frozen dataclass
        return thing


def is_numeric(leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufcV"
    return is_array or isinstance(leaf, jax.Array)


def is_traceable(batch: Any) -> bool:
    return all(is_numeric(it) or isinstance(it, numbers.Number) for it in jax.tree.leaves(batch))


def _is_no_plain_container(node: Any) -> bool:
    return type(node) not in (dict, list, tuple)


def mapped(function: Callable[[Any], Any], tree: Any, is_leaf: Any = ()) -> Any:
    """`map_batch`, which leaves registered pytrees to JAX. `is_leaf` is a type."""

    def visit(node: Any) -> Any:
        if isinstance(node, is_leaf) or jax.tree_util.all_leaves([node]):
            return function(node)
        inside = partial(mapped, function, is_leaf=is_leaf)
        return jax.tree.map(inside, node, is_leaf=lambda it: it is not node)

    return map_batch(visit, tree, _is_no_plain_container)


def traceable(batch: Any, texts: list[Any] | None = None) -> Any:
    """Other libraries' tensors become arrays, and objects are boxed.

    What `jit` cannot take is moved from a batch to `texts`, and is a constant of a result.
    """
    return mapped(partial(_traceable_leaf, texts), batch)


def _traceable_leaf(texts: list[Any] | None, leaf: Any) -> Any:
    if type(leaf) is Unreadable:
        return leaf.absent
    if type(leaf) is str:
        return _left_out(texts, leaf)
    if is_numeric(leaf) or isinstance(leaf, numbers.Number):
        return leaf
    if isinstance(leaf, Enum):  # it has few values, and is compared by `is`
        return Constant(leaf)
    if isinstance(leaf, Mapping):  # such as a tokenizer's output
        return traceable(dict(leaf), texts)
    if isinstance(leaf, list | tuple):  # a subclass, which JAX does not look into
        return traceable(list(leaf) if isinstance(leaf, list) else tuple(leaf), texts)
    if hasattr(leaf, "__array__"):
        return array if is_numeric(array := np.asarray(leaf)) else _left_out(texts, leaf)
    if (fields := fields_of(leaf)) is None:
        fields = getattr(leaf, "__dict__", {})
        if callable(leaf) or not any(hasattr(it, "__array__") for it in fields.values()):
            return _left_out(texts, leaf)
    # A size that the batch states is its weight, so each value needs a trace of its own.
    sizes = {name: fields[name] for name in _SIZES if type(fields.get(name)) is int}
    rest = {name: traceable(it, texts) for name, it in fields.items() if name not in sizes}
    return _Box((type(leaf), tuple(rest), tuple(sizes.items())), tuple(rest.values()))


def _left_out(texts: list[Any] | None, leaf: Any) -> Any:
    if texts is None:
        return Constant(leaf) if isinstance(leaf, str | bytes) else None
    texts.append(leaf)
    return Absent(len(texts) - 1, isinstance(leaf, str))


def unboxed(tree: Any, texts: Sequence[Any] | None = None) -> Any:
    """With `texts`, they are put back. Without, as inside `jit`, they cannot be read."""
    boxes = (_Box, Absent, Constant)
    return mapped(lambda it: it.opened(texts) if isinstance(it, boxes) else it, tree, boxes)


def size_of(batch: Any) -> int:
    """The number of samples in a traceable batch."""
    return leading_size(unboxed(batch, ()))
