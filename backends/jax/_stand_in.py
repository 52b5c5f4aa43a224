"""What the user's nnx module holds while the trainer has its arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_pytree_node_class
class StandIn:
    """Takes no memory, and reads as a copy of the current array.

    nnx maps over a variable's value to read it, and so do JAX's transformations. This is a tree
    whose one leaf is that copy, and which is put together again as the leaf alone.
    """

    def __init__(self, read: Callable[[str], Any], write: Callable[..., None], name: str) -> None:
        self._read, self._write, self._name = read, write, name

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        with jax.ensure_compile_time_eval():  # the array itself is about to be donated
            return (jnp.copy(self._read(self._name)),), None

    @classmethod
    def tree_unflatten(cls, nothing: None, leaves: tuple[Any]) -> Any:
        return leaves[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._write({self._name: self._read(self._name).at[index].set(value)})

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "dtype", "ndim", "size", "sharding"):
            raise AttributeError(name)
        return getattr(self._read(self._name), name)
