"""The private random generators that a loader holds, however deep."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

from hookcore._contracts.protocols import Engine, Stateful
from hookcore._data.objects import reachable


class _Accessors:
    def __init__(self, get: Any, set: Any) -> None:
        self.state_dict, self.load_state_dict = get, set


class Generators:
    """Those that are `reachable` from `holders`, saved and restored as one.

    The search does not go into what is `apart`.
    """

    def __init__(self, holders: Iterable[Any], engine: Engine, apart: Iterable[Any] = ()) -> None:
        def adapt(value: Any) -> Any:
            return host_generator(value) or engine.generator(value)

        found = reachable(holders, lambda it: adapt(it) is not None, apart=apart)
        self.found: list[Any] = [it for _, it in found]
        self._adapted: dict[str, Stateful] = {path: adapt(it) for path, it in found}

    def include(self, name: str, stateful: Stateful) -> None:
        self._adapted[name] = stateful

    def get(self) -> dict[str, Any]:
        return {name: it.state_dict() for name, it in self._adapted.items()}

    def set(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._adapted.keys():
            self._adapted[name].load_state_dict(states[name])


def host_generator(value: object) -> Stateful | None:
    import numpy as np

    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Accessors(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return _Accessors(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def reseed(generator: Any, seed: int) -> None:
    """Seed one of `Generators.found` in place."""
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        getattr(generator, "manual_seed", generator.seed)(seed)
