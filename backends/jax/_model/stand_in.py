"""What the user's nnx module holds while the trainer has its arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from hookcore.backends.jax._model.structure import Structure, is_key, is_variable, path_name
from hookcore.backends.jax._private import raw_value_of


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

    def __eq__(self, other: object) -> bool:
        return other is self  # and no array is asked

    __hash__ = object.__hash__

    def __setitem__(self, index: Any, value: Any) -> None:
        self._write({self._name: self._read(self._name).at[index].set(value)})

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "dtype", "ndim", "size", "sharding"):
            raise AttributeError(name)
        return getattr(self._read(self._name), name)


class Emptied:
    """A module that has been given stand-ins, and whether user code has written to it since."""

    def __init__(self, model: Any, structure: Structure, stand_in: Callable[[str], Any]) -> None:
        # nnx would take a stand-in outside a variable for a part of the graph.
        state = nnx.state(model)
        found = jax.tree.leaves(state, is_leaf=is_variable)
        leaves = [(is_variable(it), leaf) for it in found for leaf in jax.tree.leaves(it)]
        held = [
            stand_in(name) if is_wrapped else leaf
            for name, (is_wrapped, leaf) in zip(structure.names, leaves, strict=False)
        ]
        self._model, self._held = structure.write(model, held), held
        self._names = structure.names
        nodes = [node for _, node in nnx.iter_graph(model)]
        self._variables = list(filter(is_variable, nodes))
        self._dicts = [vars(it) for it in nodes if isinstance(it, nnx.Pytree)]
        self._values = list(map(raw_value_of, self._variables))
        self._attributes = list(map(dict, self._dicts))

    def is_edited(self) -> bool:
        try:
            return self._dicts != self._attributes or self._values != [
                *map(raw_value_of, self._variables)
            ]
        except (TypeError, ValueError):  # an array has been compared with another
            return True

    def refill(self, leaves: list[Any]) -> None:
        """Give the module these arrays wherever it has no others of its own."""
        held = {id(it): leaf for it, leaf in zip(self._held, leaves, strict=False)}
        named = dict(zip(self._names, leaves, strict=True))

        def current(path: Any, found: Any) -> Any:
            if id(found) in held:
                return held[id(found)]
            own = named.get(path_name(path).removesuffix(".value"))
            # nnx.jit writes back what it has read.
            is_same = own is not None and not is_key(own) and jnp.array_equal(own, found)
            return own if is_same else found

        state = nnx.state(self._model)
        filled = jax.tree.map_with_path(current, state, is_leaf=lambda it: type(it) is StandIn)
        nnx.update(self._model, filled)
