"""The private random generators that a loader holds, however deep."""

from __future__ import annotations

import logging
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from hookcore._contracts.protocols import Engine, Stateful

_DEEPEST = 8
_LONGEST = 256  # a longer list or dict holds samples or words, not transforms
_MOST_LOOKED_AT = 50_000
_READING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_LIBRARIES = {"torch", "paddle", "numpy", "builtins", "hookcore"}


class _Accessors:
    def __init__(self, get: Any, set: Any) -> None:
        self.state_dict, self.load_state_dict = get, set


class Generators:
    """Those in `holders`' attributes, transforms, closures and the globals that their code
    names, saved and restored as one. The search does not go into what is `apart`."""

    def __init__(self, holders: Iterable[Any], engine: Engine, apart: Iterable[Any] = ()) -> None:
        self.found: list[Any] = []
        self._adapted: dict[str, Stateful] = {}
        waiting = deque((str(index), it, 0) for index, it in enumerate(holders))
        seen = {id(it): it for it in (*apart, *(it for _, it, _ in waiting))}
        while waiting and len(seen) < _MOST_LOOKED_AT:
            path, holder, depth = waiting.popleft()
            for name, value in _held_by(holder):
                if isinstance(value, str | bytes | int | float) or (depth and id(value) in seen):
                    continue
                if (adapted := host_generator(value) or engine.generator(value)) is not None:
                    self.found.append(value)
                    self._adapted[f"{path}.{name}"] = adapted
                elif depth < _DEEPEST and id(value) not in seen:
                    waiting.append((f"{path}.{name}", value, depth + 1))
                seen[id(value)] = value

    def include(self, name: str, stateful: Stateful) -> None:
        self._adapted[name] = stateful

    def get(self) -> dict[str, Any]:
        return {name: it.state_dict() for name, it in self._adapted.items()}

    def set(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._adapted.keys():
            self._adapted[name].load_state_dict(states[name])


def _held_by(holder: Any) -> Iterator[tuple[object, Any]]:
    kind = type(holder)
    if isinstance(holder, list | tuple | dict):
        if len(holder) <= _LONGEST:
            items = holder.items() if isinstance(holder, dict) else enumerate(holder)
            yield from ((key, it) for key, it in items if isinstance(key, str | int))
    elif kind is partial:
        yield from {"func": holder.func, "args": holder.args, "keywords": holder.keywords}.items()
    elif kind is types.MethodType or kind is types.BuiltinMethodType:
        yield from {"self": holder.__self__, "func": getattr(holder, "__func__", None)}.items()
    elif kind is types.FunctionType:
        yield from _named_by(holder)
    elif not (
        isinstance(holder, type | types.ModuleType | logging.Logger)
        or hasattr(kind, "dtype")
        or hasattr(kind, "__hookcore_run__")
    ):
        yield from list(getattr(holder, "__dict__", {}).items())
        if kind.__module__.partition(".")[0] not in _LIBRARIES:
            yield (
                "class",
                [it for own in kind.__mro__ for it in vars(own).values() if host_generator(it)],
            )
            yield from ((name, getattr(kind, name)) for name in _READING if name in dir(kind))


def _named_by(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
        return
    code, known = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield from ((name, known[name]) for name in code.co_names if name in known)
    yield "defaults", function.__defaults__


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
