"""Looking inside a loader for its samplers, datasets and private random generators."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Engine, Stateful

_LINKS = ("batch_sampler", "sampler", "dataset", "datasets", "loader", "data")
_MOST_PARTS = 4096


def parts_of(loader: Any, links: Iterable[str] = _LINKS) -> list[Any]:
    """Return `loader` and the samplers and datasets that it holds, each once."""
    found = {id(loader): loader}
    waiting = [loader]
    while waiting and len(found) < _MOST_PARTS:
        holder = waiting.pop(0)
        for link in links:
            if link == "data" and link not in getattr(holder, "__dict__", ()):
                continue  # as a property, it may load something
            held = getattr(holder, link, None)
            for part in held if link == "datasets" and isinstance(held, list) else [held]:
                if (
                    hasattr(part, "__dict__")
                    and not hasattr(part, "shape")
                    and id(part) not in found
                ):
                    found[id(part)] = part
                    waiting.append(part)
    return list(found.values())


class _Accessors:
    def __init__(self, get: Any, set: Any) -> None:
        self.state_dict, self.load_state_dict = get, set


class Generators:
    """The random generators that some objects keep as attributes, saved and restored as one."""

    def __init__(self, holders: Iterable[Any], engine: Engine) -> None:
        self.found: list[Any] = []
        self._adapted: dict[str, Stateful] = {}
        for index, holder in enumerate(holders):
            for name, value in getattr(holder, "__dict__", {}).items():
                adapted = _host_generator(value) or engine.generator(value)
                if adapted is not None:
                    self.found.append(value)
                    self._adapted[f"{index}.{name}"] = adapted

    def include(self, name: str, stateful: Stateful) -> None:
        self._adapted[name] = stateful

    def get(self) -> dict[str, Any]:
        return {name: it.state_dict() for name, it in self._adapted.items()}

    def set(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._adapted.keys():
            self._adapted[name].load_state_dict(states[name])


def _host_generator(value: object) -> Stateful | None:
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
