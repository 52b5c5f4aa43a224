"""A model and its state as a flat list of arrays, and the fixed rest that puts them together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, MutableMapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from hookcore import ConfigError, UnsupportedError
from hookcore.checks import abridge

STATE = "state"


def is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key)


def is_float(value: Any) -> bool:
    return not is_key(value) and jnp.issubdtype(jnp.result_type(value), jnp.inexact)


def is_equinox(value: Any) -> bool:
    return any(it.__module__.startswith("equinox.") for it in type(value).__mro__)


def equinox_kind(value: Any) -> str:
    """The name of the class in `equinox.nn` that `value` is of; or else an empty one."""
    kinds = (it.__name__ for it in type(value).__mro__ if it.__module__.startswith("equinox.nn"))
    return next(kinds, "")


def children_of(node: Any) -> list[Any]:
    """One level of a pytree."""
    if jax.tree_util.all_leaves([node]):
        return []
    return jax.tree.leaves(node, is_leaf=lambda it: it is not node)


def path_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")


class Layout(ABC):
    """One tree's leaves."""

    identity: Hashable
    """Equal for two trees that compile to the same program."""
    names: list[str]
    parameters: list[int]
    """The indices of the leaves that can be trained."""
    random: list[int]
    """The indices of the leaves that are random state."""
    settings: list[str]
    """Parameters that start frozen, since their library would not train them."""
    sown: list[str]
    """Values that a forward pass has only recorded."""

    @abstractmethod
    def merge(self, leaves: list[Any]) -> Any:
        """A new tree."""

    @abstractmethod
    def changes(self, model: Any, leaves: list[Any]) -> dict[int, Any]:
        """What a forward pass has written into `merge(leaves)`, by index."""

    def added(self, model: Any) -> list[str]:
        """The variables that a forward pass has added to `merge(leaves)`, but for sown values."""
        return []

    @abstractmethod
    def write(self, model: Any, leaves: list[Any]) -> Any:
        """Return the user's model with these leaves, changed in place if it is a module."""

    @abstractmethod
    def subtree(self, indices: list[int], leaves: list[Any]) -> Any:
        """The tree that optax sees, given the leaves at `indices`."""

    @abstractmethod
    def holders(self, leaves: list[Any]) -> list[tuple[tuple[Any, ...], Any]]:
        """For each leaf, the path and the value that a filter is asked about."""

    @cached_property
    def aliases(self) -> dict[str, str]:
        return {}


class Structure:
    """The model's leaves, followed by those of its state."""

    def __init__(self, model: Layout, state: Layout | None) -> None:
        self.model, self.state, self._size = model, state, len(model.names)
        self.identity = (model.identity, state and state.identity)
        self.names = model.names + (state.names if state else [])
        self.parameters = model.parameters
        self.random = model.random + [self._size + at for at in (state.random if state else ())]
        self.index = {name: at for at, name in enumerate(self.names)}
        if len(self.index) != len(self.names):
            twice = {name for at, name in enumerate(self.names) if self.index[name] != at}
            raise ConfigError(
                f"Two arrays have the same dotted name, {abridge(twice)}. Rename one of the keys."
            )

    def merge(self, leaves: list[Any]) -> Any:
        return self.model.merge(leaves[: self._size])

    def write(self, model: Any, leaves: list[Any]) -> Any:
        return self.model.write(model, leaves[: self._size])

    def changes(self, model: Any, leaves: list[Any]) -> dict[int, Any]:
        return self.model.changes(model, leaves[: self._size])

    def state_of(self, leaves: list[Any]) -> Any:
        return self.state and self.state.merge(leaves[self._size :])

    def state_changes(self, returned: Any) -> dict[int, Any]:
        """The state that a loss function has returned, by index."""
        layout, leaves = _split_state(returned)
        given, own = set(layout.names), set(self.names[self._size :])
        if given != own:
            raise ConfigError(
                f'The "state" that the loss function returned has {abridge(given - own) or "less"}'
                f" in place of {abridge(own - given) or 'nothing'}. Return it in the form of "
                'Trainer(state=...); with linen that may be updates["batch_stats"].'
            )
        return dict(zip(map(self.index.__getitem__, layout.names), leaves, strict=True))


def split(model: Any, state: Any) -> tuple[Structure, list[Any]]:
    layout: Layout
    if isinstance(model, nnx.Pytree):
        graph, variables = nnx.split(model)
        layout, leaves = _Module(graph, variables), jax.tree.leaves(variables)
    else:
        layout = tree = _Pytree(model, is_state=False)
        leaves = tree.arrays_of(model)
    if state is None:
        return Structure(layout, None), leaves
    of_state, more = _split_state(state)
    return Structure(layout, of_state), leaves + more


def _split_state(state: Any) -> tuple[Layout, list[Any]]:
    layout = _Pytree(state, is_state=True)
    return layout, layout.arrays_of(state)


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _key_of_setting(value: Any) -> Hashable:
    """One that can change in place, as a list or a config does, is told by its address."""
    try:
        hash(value)
    except TypeError:
        return id(value)
    return (value,)


class _Compared:
    """A key for what can be compared, but perhaps not hashed."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Compared) and bool(self.value == other.value)


class _Module(Layout):
    def __init__(self, graph: Any, state: Any) -> None:
        self._graph = graph
        self._tree: Any = jax.tree.structure(state)
        settings = (getattr(it, "value", None) for _, it in graph.attributes)
        self.identity = (_Compared(graph), self._tree, *map(_key_of_setting, settings))
        self.names, self.parameters, self.random, self.settings, self.sown = [], [], [], [], []
        self._paths = set()
        for path, variable in jax.tree.flatten_with_path(state, is_leaf=is_variable)[0]:
            self._paths.add(path)
            for inner, leaf in jax.tree.flatten_with_path(variable)[0]:
                if isinstance(variable, nnx.RngState) or is_key(leaf):
                    self.random.append(len(self.names))
                elif isinstance(variable, nnx.Param) and is_float(leaf):
                    self.parameters.append(len(self.names))
                self.names.append(path_name((*path, *inner[1:])))
                if isinstance(variable, nnx.Intermediate):
                    self.sown.append(self.names[-1])

    def merge(self, leaves: list[Any]) -> Any:
        return nnx.merge(self._graph, self._tree.unflatten(leaves))

    def changes(self, model: Any, leaves: list[Any]) -> dict[int, Any]:
        found = jax.tree.flatten_with_path(nnx.state(model), is_leaf=is_variable)[0]
        after = jax.tree.leaves([variable for path, variable in found if path in self._paths])
        if len(after) != len(self.names):
            raise ConfigError("The forward pass removed or restructured variables of the model.")
        return {at: leaf for at, leaf in enumerate(after) if leaf is not leaves[at]}

    def added(self, model: Any) -> list[str]:
        found = jax.tree.flatten_with_path(nnx.state(model), is_leaf=is_variable)[0]
        new = [(path, it) for path, it in found if path not in self._paths]
        return [path_name(path) for path, it in new if not isinstance(it, nnx.Intermediate)]

    def write(self, model: Any, leaves: list[Any]) -> Any:
        nnx.update(model, self._tree.unflatten(leaves))
        return model

    def subtree(self, indices: list[int], leaves: list[Any]) -> Any:
        by_index = dict(zip(indices, leaves, strict=True))
        numbered = nnx.to_flat_state(self._tree.unflatten(range(len(self.names))))
        chosen = [(path, it) for path, it in numbered if by_index.keys() & set(jax.tree.leaves(it))]
        return jax.tree.map(by_index.get, nnx.as_pure(nnx.from_flat_state(chosen)))

    def holders(self, leaves: list[Any]) -> list[tuple[tuple[Any, ...], Any]]:
        flat = nnx.to_flat_state(self._tree.unflatten(leaves[: len(self.names)]))
        return [(path, it) for path, it in flat for _ in jax.tree.leaves(it)]

    @cached_property
    def aliases(self) -> dict[str, str]:
        own = [self.names[at] for at in self.parameters]
        found: dict[str, str] = {}
        model = self.merge([np.zeros(())] * len(self.names))
        for paths in nnx.find_duplicates(model):
            places = [".".join(map(str, path)) for path in paths]
            for name, place in ((name, it) for name in own for it in places):
                if f"{name}.".startswith(f"{place}."):
                    found |= {it + name.removeprefix(place): name for it in places if it != place}
        return found


class _Pytree(Layout):
    def __init__(self, root: Any, *, is_state: bool) -> None:
        self._tree: Any
        named, self._tree = jax.tree.flatten_with_path(root)
        self._fixed = [leaf for _, leaf in named]
        arrays: tuple[type, ...] = (jax.Array, np.ndarray, np.generic)
        if is_state:
            arrays += (int, float)
        # Beside functions and flags, a Python float is a setting.
        elif all(isinstance(leaf, (*arrays, float)) for leaf in self._fixed):
            arrays += (float,)
        self._places = [at for at, leaf in enumerate(self._fixed) if isinstance(leaf, arrays)]
        leaves = [self._fixed[at] for at in self._places]
        for at in self._places:
            self._fixed[at] = None
        self.identity = (self._tree, *map(_key_of_setting, self._fixed))
        self._paths = [named[at][0] for at in self._places]
        prefix = (STATE,) if is_state else ()
        self.names = [path_name((*prefix, *path)) or "params" for path in self._paths]
        # The tree may hold nnx modules or their state, whose variables say what they are.
        holders = jax.tree.leaves(root, is_leaf=is_variable)
        kinds = [
            type(it) if is_variable(it) else nnx.Param
            for it in holders
            for _ in jax.tree.leaves(it)
        ]
        found = [(at, leaf, kinds[self._places[at]]) for at, leaf in enumerate(leaves)]
        self.parameters = [
            at for at, it, kind in found if is_float(it) and issubclass(kind, nnx.Param)
        ]
        self.random = [at for at, it, kind in found if is_key(it) or issubclass(kind, nnx.RngState)]
        self.settings, self.sown = [], []
        if numbers := [self.names[at] for at in self.parameters if type(leaves[at]) is float]:
            nodes = jax.tree.leaves_with_path(root, is_leaf=is_equinox)
            stems = tuple(
                f"{path_name(path)}." if path else "" for path, it in nodes if is_equinox(it)
            )
            self.settings = [name for name in numbers if name.startswith(stems)]

    def arrays_of(self, root: Any) -> list[Any]:
        found = self._tree.flatten_up_to(root)
        return [found[at] for at in self._places]

    def _filled(self, background: list[Any], indices: Sequence[int], leaves: list[Any]) -> Any:
        for index, leaf in zip(indices, leaves, strict=True):
            background[self._places[index]] = leaf
        return self._tree.unflatten(background)

    def merge(self, leaves: list[Any]) -> Any:
        return self._filled(list(self._fixed), range(len(leaves)), leaves)

    def changes(self, model: Any, leaves: list[Any]) -> dict[int, Any]:
        # As under jax.grad, writing into the tree changes no parameter.
        parameters = set(self.parameters)
        after = enumerate(self.arrays_of(model))
        return {at: it for at, it in after if it is not leaves[at] and at not in parameters}

    def write(self, model: Any, leaves: list[Any]) -> Any:
        return self.merge(leaves)

    def subtree(self, indices: list[int], leaves: list[Any]) -> Any:
        return self._filled([None] * len(self._fixed), indices, leaves)

    def holders(self, leaves: list[Any]) -> list[tuple[tuple[Any, ...], Any]]:
        return [(tuple(map(key_of, path)), leaves[at]) for at, path in enumerate(self._paths)]


def key_of(entry: Any) -> Any:
    """The key, index or attribute's name in one entry of a path."""
    return next(getattr(entry, it) for it in ("key", "idx", "name") if hasattr(entry, it))


def node_at(tree: Any, path: Sequence[Any]) -> Any:
    for entry in path:
        is_attribute = isinstance(entry, jax.tree_util.GetAttrKey)
        tree = getattr(tree, entry.name) if is_attribute else tree[key_of(entry)]
    return tree


def put_buffer(root: Any, name: str, value: Any) -> None:
    """Add an array to a module or to nested dicts, in place; or with None remove it."""
    *parents, last = name.split(".")
    for segment in parents:
        root = _child(root, segment)
    if isinstance(root, nnx.Pytree):
        delattr(root, last) if value is None else setattr(root, last, nnx.data(nnx.Variable(value)))
    elif isinstance(root, MutableMapping):
        root.pop(last) if value is None else root.update({last: value})
    else:
        raise UnsupportedError(
            f"The saved run added or removed {name}, which a resume can do only in a dict or an "
            "nnx module. Build the model as it was when it was saved."
        )


def _child(node: Any, segment: str) -> Any:
    if isinstance(node, dict):
        return node.setdefault(segment, {})
    is_index = segment.isdigit() and hasattr(node, "__getitem__")
    return node[int(segment)] if is_index else getattr(node, segment, None)
