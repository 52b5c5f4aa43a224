"""Which parameters each optimizer holds: the meaning of `trains`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import jax
from flax import nnx

from hookcore import ConfigError
from hookcore.backends.jax._structure import Structure, path_name
from hookcore.checks import abridge, warn
from hookcore.engine import matching

_FORMS = "names, patterns, nnx filters such as nnx.LoRAParam, or a tree of booleans"
_COLLECTIONS = ("batch_stats", "cache", "constants", "intermediates", "spectral_stats")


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
        asked = [None if it is None else _chosen(it, names, structure, leaves) for it in self._each]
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
        _warn_of_statistics(set().union(*groups), names)
        return [[name for name in names if name in it] for it in groups]


def _chosen(
    trains: Any, names: tuple[str, ...], structure: Structure, leaves: list[Any]
) -> set[str]:
    if isinstance(trains, str):
        aliases = structure.model.aliases
        return {aliases.get(it, it) for it in _by_name(trains, [*names, *aliases])}
    if type(trains) in (list, tuple, set, frozenset):
        each = [(it, _chosen(it, names, structure, leaves)) for it in trains]
        chosen = set().union(*(found for _, found in each))
        if chosen and (idle := [repr(it) for it, found in each if not found]):
            warn(f"In trains, {abridge(idle)} chooses no parameter. They are: {abridge(names)}.")
        return chosen
    flags = jax.tree.leaves_with_path(trains)
    if flags and all(path and isinstance(flag, bool) for path, flag in flags):
        stems = tuple(f"{path_name(path)}." for path, flag in flags if flag)
        return {name for name in names if f"{name}.".startswith(stems)}
    if not callable(trains) or not jax.tree_util.all_leaves([trains]):
        raise ConfigError(f"trains takes {_FORMS}, not {trains!r}.")
    accepts, holders = nnx.filterlib.to_predicate(trains), structure.model.holders(leaves)
    return {name for name in names if accepts(*holders[structure.index[name]])}


def _by_name(pattern: str, names: list[str]) -> list[str]:
    begun = [name for name in names if name.startswith(pattern)]
    with suppress(ConfigError):
        found = matching(names, pattern)
        # "layers.1" never means "layers.10", but "head" may have been meant for "head_norm" too.
        is_index = pattern.rpartition(".")[2].isdigit()
        if not is_index and (others := set(begun).difference(found)):
            warn(
                f"trains={pattern!r} takes whole segments of a name, so it leaves out "
                f"{abridge(others)}. Write '{pattern}*' to train those too, or '{pattern}.' if not."
            )
        return found
    return begun  # with no whole segment to go by, it is the start of one


def _warn_of_statistics(held: Iterable[str], names: tuple[str, ...]) -> None:
    is_linen = any(name.startswith("params.") for name in names)
    found = [
        name
        for name in held
        if "batch_stats" in name.split(".")
        or (is_linen and name.partition(".")[0] in _COLLECTIONS)
        or name.endswith(("_ema.average", "_ema.hidden"))  # Haiku's
    ]
    if found:
        warn(
            f"The optimizer holds {abridge(found, 3)} as weights: no forward pass updates them, "
            'and weight decay shrinks them. Build Trainer(variables["params"], ..., '
            'state=variables["batch_stats"]), and return the new ones under "state".'
        )
