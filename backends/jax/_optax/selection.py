"""Which parameters each optimizer holds: the meaning of `trains`."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
from flax import nnx

from hookcore import ConfigError
from hookcore._contracts.patterns import matching
from hookcore.backends.jax._model.structure import Structure, equinox_kind, path_name
from hookcore.checks import abridge

_FORMS = "names, patterns, nnx filters such as nnx.LoRAParam, or a tree of booleans"
_COLLECTIONS = (
    "batch_stats",
    "cache",
    "constants",
    "intermediates",
    "perturbations",
    "spectral_stats",
    "_overwrite_with_gradient",
)


class Selection:
    def __init__(self, trains: tuple[Any, ...] | None, optimizers: int) -> None:
        if optimizers > 1 and len(trains or ()) != optimizers:
            raise ConfigError(
                f"With {optimizers} optax transformations, trains must be a list of {optimizers} "
                'that says what each one trains, as in trains=["*.kernel", None]. None is the rest.'
            )
        self._each: list[Any] = list(trains) if trains and optimizers > 1 else [trains]
        self._known: dict[tuple[str, ...], list[list[str]]] = {}

    def of(self, structure: Structure, leaves: list[Any]) -> list[list[str]]:
        """For each optimizer its parameters' names, in the model's order."""
        names = tuple(structure.names[at] for at in structure.parameters)
        if names not in self._known:
            self._known[names] = self._choose(names, structure, leaves)
        return self._known[names]

    def _choose(
        self, names: tuple[str, ...], structure: Structure, leaves: list[Any]
    ) -> list[list[str]]:
        # Later a hook may remove all that one item has chosen.
        choose = partial(_chosen, names, structure, leaves, not self._known)
        asked = [None if it is None else choose(it) for it in self._each]
        rest = set(names).difference(*filter(None, asked))
        groups = [rest if it is None else it for it in asked]
        for trains, group in zip(self._each, groups, strict=True):
            if not group:
                raise ConfigError(
                    f"The optimizer would hold none of the model's parameters: trains={trains!r} "
                    f"chooses none. They are named like {names[0]!r}."
                )
        if twice := [name for name in names if sum(name in it for it in groups) > 1]:
            raise ConfigError(f"Two of the optimizers hold {abridge(twice)}. Give each its own.")
        return [[name for name in names if name in it] for it in groups]

    def statistics(self, structure: Structure, leaves: list[Any]) -> set[str]:
        """The libraries' state that an optimizer holds, though no `trains` has named it."""
        groups = zip(self._each, self.of(structure, leaves), strict=True)
        held = [name for trains, group in groups if trains is None for name in group]
        parts = [name.split(".") for name in structure.names]
        roots = {tuple(it[: it.index("params")]) for it in parts if "params" in it}
        stems = tuple(".".join((*root, it, "")) for root in roots for it in _COLLECTIONS)
        nodes = jax.tree.leaves_with_path(structure.merge(leaves), is_leaf=_is_equinox_state)
        stems += tuple(f"{path_name(path)}." for path, it in nodes if _is_equinox_state(it))
        return {
            name
            for name in held
            if "batch_stats" in name.split(".")
            or name.startswith(stems)
            or name.endswith(("_ema.average", "_ema.hidden"))  # Haiku's
        }


def _chosen(
    names: Collection[str], structure: Structure, leaves: list[Any], is_strict: bool, trains: Any
) -> set[str]:
    if type(trains) in (list, tuple, set, frozenset):
        return set().union(*(_chosen(names, structure, leaves, is_strict, it) for it in trains))
    if isinstance(trains, str):
        aliases = structure.model.aliases
        try:
            return {aliases.get(it, it) for it in matching([*names, *aliases], trains)}
        except ConfigError as error:
            if is_strict:
                raise ConfigError(f"trains={trains!r} chooses no parameter. {error}") from None
            return set()
    flags = jax.tree.leaves_with_path(trains)
    if flags and all(path and isinstance(flag, bool) for path, flag in flags):
        stems = {path_name(path).removesuffix(".value") for path, flag in flags if flag}
        # A mask that was made from the model has flags for its other leaves too.
        paths = [path_name(it) for it, _ in jax.tree.leaves_with_path(structure.merge(leaves))]
        known = set().union(*map(_stems_of, (*paths, *names)))
        if is_strict and (unknown := stems - known):
            raise ConfigError(
                f"In trains, {abridge(unknown)} chooses no parameter. They are: {abridge(names)}."
            )
        return {name for name in names if stems & _stems_of(name)}
    if not callable(trains) or not jax.tree_util.all_leaves([trains]):
        raise ConfigError(f"trains takes {_FORMS}, not {trains!r}.")
    accepts, holders = nnx.filterlib.to_predicate(trains), structure.model.holders(leaves)
    found = {name for name in names if accepts(*holders[structure.index[name]])}
    if is_strict and not found:
        raise ConfigError(f"trains={trains!r} chooses no parameter. They are: {abridge(names)}.")
    return found


def _is_equinox_state(node: Any) -> bool:
    return equinox_kind(node) == "State"


def _stems_of(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[: at + 1]) for at in range(len(parts))}
