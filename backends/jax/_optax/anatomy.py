"""What each leaf of an optax state is for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import jax
import optax

from hookcore.backends.jax._model.structure import children_of, path_name

_RATE_NAMES = ("learning_rate", "lr", "step_size")
"""Where two of them act on one parameter, the earlier is its rate."""

_ASKING = {"Linesearch": "value_fn", "SAMState": "grad_fn", "HutchinsonState": "obj_fn"}
_STEERING = {
    "ScheduleFreeState": "schedule-free",
    "LookaheadState": "lookahead",
    "SAMState": "SAM",
    "MechanicState": "Mechanic",
    "ProdigyState": "Prodigy",
    "DAdaptAdamWState": "D-Adaptation",
    "COCOBState": "COCOB",
    "MadgradState": "MADGRAD",
    "MomoState": "MoMo",
    "MomoAdamState": "MoMo",
}
"""The states of optimizers that count on the weights going where their updates say."""


class Anatomy:
    """All numbers are indices into the state's leaves."""

    def __init__(self, state: Any, trees: list[Any], held: list[list[str]]) -> None:
        """For each optimizer, `trees` has what it was given, and `held` those leaves' names."""
        self.tree = cast(Any, jax.tree.structure(state))
        paths = [path for path, _ in jax.tree.leaves_with_path(state)]
        self.names = list(map(path_name, paths))
        self.hyperparameters: dict[int, str] = {}
        """The injected ones that no schedule sets."""
        self.injected_schedules: list[int] = []
        self.schedule_counts: list[int] = []
        self.own_counts: list[int] = []
        """Those that correct the bias of moments, and so belong to each parameter."""
        self.averages: dict[int, int] = {}
        """A schedule-free optimizer's `z` for each parameter, with its `b1`."""
        self.asks: set[str] = set()
        """The functions of the loss that its parts take."""
        injected: set[int] = set()
        nodes = list(named_tuples(self.tree.unflatten(range(len(paths)))))
        private = optax.contrib.DifferentiallyPrivateAggregateState
        self.wants_each_sample = any(isinstance(it, private) for it in nodes)
        for node in nodes:
            self._note(node)
            injected.update(jax.tree.leaves(getattr(node, "hyperparams", ())))
        by_path = [
            dict(zip((path for path, _ in jax.tree.leaves_with_path(tree)), names, strict=True))
            for tree, names in zip(trees, held, strict=True)
        ]
        self.owners: dict[int, str] = {}
        """The parameter that a leaf is about: the one with whose path its own ends."""
        for at, path in enumerate(paths):
            own = by_path[path[0].idx if by_path[1:] else 0]
            ends = (path[cut:] for cut in range(len(by_path) > 1, len(path) + 1))
            if at not in injected and (name := next(filter(None, map(own.get, ends)), None)):
                self.owners[at] = name
        self.steering: dict[str, set[str]] = {}
        """The parameters of each such optimizer, by its name."""
        for node in nodes:
            if kind := _STEERING.get(type(node).__name__):
                places = jax.tree.leaves(node)
                names = {self.owners[at] for at in places if at in self.owners}
                everything = held[paths[places[0]][0].idx if held[1:] else 0]
                self.steering.setdefault(kind, set()).update(names or everything)

    def _note(self, node: Any) -> None:
        fields = set(node._fields)
        for name, at in getattr(node, "hyperparams", {}).items():
            if name not in getattr(node, "hyperparams_states", ()):
                self.hyperparameters[at] = name
            elif name in _RATE_NAMES:
                self.injected_schedules.append(at)
        if isinstance(node, optax.ScaleByScheduleState):
            self.schedule_counts.append(node.count)
        elif isinstance(node, optax.contrib.ScheduleFreeState):
            self.averages |= dict.fromkeys(jax.tree.leaves(node.z), node.b1)
        elif "count" in fields and fields & {"mu", "nu", "v"} and type(node.count) is int:
            self.own_counts.append(node.count)
        self.asks.update(it for kind, it in _ASKING.items() if kind in type(node).__name__)

    def rate_candidates(self) -> list[int]:
        """The injected rates, the likeliest first."""
        found = {at: name for at, name in self.hyperparameters.items() if name in _RATE_NAMES}
        return sorted(found, key=lambda at: _RATE_NAMES.index(found[at]))


def named_tuples(root: Any) -> Iterator[Any]:
    if isinstance(root, tuple) and hasattr(root, "_fields"):
        yield root
    for child in children_of(root):
        yield from named_tuples(child)
