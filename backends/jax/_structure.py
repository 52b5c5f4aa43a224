"""A model as a flat list of arrays, and the fixed rest that puts it together again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from hookcore import ConfigError


def is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key)


def is_float(value: Any) -> bool:
    return not is_key(value) and jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


class Structure(ABC):
    identity: Hashable
    """Equal for two models that compile to the same program."""
    names: list[str]
    parameters: list[int]
    """The indices of the leaves that can be trained."""
    random: list[int]
    """The indices of the leaves that are random state."""

    @abstractmethod
    def merge(self, leaves: list[Any]) -> Any:
        """A new model."""

    @abstractmethod
    def leaves_of(self, model: Any) -> list[Any]:
        """The leaves of a model from `merge`, after a forward pass."""

    @abstractmethod
    def write(self, model: Any, leaves: list[Any]) -> Any:
        """Return the user's model with these leaves, changed in place if it is a module."""

    @abstractmethod
    def subtree(self, indices: list[int], leaves: list[Any]) -> Any:
        """The tree that optax sees, given the leaves at `indices`."""


def split(model: Any) -> tuple[Structure, list[Any]]:
    if isinstance(model, nnx.Pytree):
        graph, state = nnx.split(model)
        return _Module(graph, state), jax.tree.leaves(state)
    named, tree = jax.tree.flatten_with_path(model)
    structure = _Pytree(named, tree)
    return structure, [named[at][1] for at in structure.places]


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


class _Module(Structure):
    def __init__(self, graph: Any, state: Any) -> None:
        self._graph = graph
        self._tree: Any = jax.tree.structure(state)
        self.identity = (graph, self._tree)
        self.names, self.parameters, self.random = [], [], []
        self._paths = set()
        for path, variable in jax.tree.flatten_with_path(state, is_leaf=_is_variable)[0]:
            self._paths.add(path)
            for inner, leaf in jax.tree.flatten_with_path(variable)[0]:
                if isinstance(variable, nnx.RngState) or is_key(leaf):
                    self.random.append(len(self.names))
                elif isinstance(variable, nnx.Param) and is_float(leaf):
                    self.parameters.append(len(self.names))
                self.names.append(path_name((*path, *inner[1:])))

    def merge(self, leaves: list[Any]) -> Any:
        return nnx.merge(self._graph, self._tree.unflatten(leaves))

    def leaves_of(self, model: Any) -> list[Any]:
        # Variables that the pass has added, as `sow` does, do not outlive it.
        found = jax.tree.flatten_with_path(nnx.state(model), is_leaf=_is_variable)[0]
        leaves = jax.tree.leaves([variable for path, variable in found if path in self._paths])
        if len(leaves) != len(self.names):
            raise ConfigError("The forward pass removed or restructured variables of the model.")
        return leaves

    def write(self, model: Any, leaves: list[Any]) -> Any:
        nnx.update(model, self._tree.unflatten(leaves))
        return model

    def subtree(self, indices: list[int], leaves: list[Any]) -> Any:
        by_index = dict(zip(indices, leaves, strict=True))
        numbered = nnx.to_flat_state(self._tree.unflatten(range(len(self.names))))
        chosen = [(path, it) for path, it in numbered if by_index.keys() & set(jax.tree.leaves(it))]
        return jax.tree.map(by_index.get, nnx.as_pure(nnx.from_flat_state(chosen)))


class _Pytree(Structure):
    def __init__(self, named: list[tuple[Any, Any]], tree: Any) -> None:
        self._tree, self._fixed = tree, [leaf for _, leaf in named]
        arrays = (jax.Array, np.ndarray, np.generic)
        # Beside functions and flags, as in an Equinox module, a Python float is a setting.
        if all(isinstance(leaf, (*arrays, float)) for leaf in self._fixed):
            arrays = (*arrays, float)  # type: ignore[assignment]
        self.places = [at for at, leaf in enumerate(self._fixed) if isinstance(leaf, arrays)]
        leaves = [self._fixed[at] for at in self.places]
        for at in self.places:
            self._fixed[at] = None
        self.identity = (tree, *(it if isinstance(it, Hashable) else id(it) for it in self._fixed))
        self.names = [path_name(named[at][0]) or "params" for at in self.places]
        self.parameters = [at for at, leaf in enumerate(leaves) if is_float(leaf)]
        self.random = [at for at, leaf in enumerate(leaves) if is_key(leaf)]
        if len(set(self.names)) != len(self.names):
            raise ConfigError(
                'Two parameters have the same dotted name; rename the key with a ".".'
            )

    def _filled(self, background: list[Any], indices: Sequence[int], leaves: list[Any]) -> Any:
        for index, leaf in zip(indices, leaves, strict=True):
            background[self.places[index]] = leaf
        return self._tree.unflatten(background)

    def merge(self, leaves: list[Any]) -> Any:
        return self._filled(list(self._fixed), range(len(leaves)), leaves)

    def leaves_of(self, model: Any) -> list[Any]:
        found = self._tree.flatten_up_to(model)
        return [found[at] for at in self.places]

    def write(self, model: Any, leaves: list[Any]) -> Any:
        return self.merge(leaves)

    def subtree(self, indices: list[int], leaves: list[Any]) -> Any:
        return self._filled([None] * len(self._fixed), indices, leaves)
