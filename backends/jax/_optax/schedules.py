"""optax schedules, read on the host."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import jax
import numpy as np

_BLOCK = 1024
_SOME_COUNTS = (0, 1, 3, 10, 30, 100, 1000, 10_000, 100_000)


def as_float(number: Any) -> float:
    """The shortest decimal that is this float32 or float64: 0.1, not 0.10000000149."""
    array = np.asarray(number)
    return float(array) if array.dtype == np.float64 else float(str(np.float32(array)))


class Table:
    """A schedule's values. It runs ahead in blocks, off the hot path."""

    def __init__(self, schedule: Callable[[Any], Any]) -> None:
        self._schedule = schedule
        self._block: tuple[int, Any] = (-1, None)

    def __call__(self, count: int) -> float:
        block, within = divmod(count, _BLOCK)
        if self._block[0] != block:
            counts = np.arange(_BLOCK, dtype=np.int32) + block * _BLOCK
            try:
                self._block = (block, np.asarray(jax.vmap(self._schedule)(counts)))
            except TypeError:  # plain Python, which cannot be traced
                self._block = (block, None)
        rates = self._block[1]
        return float(self._schedule(count)) if rates is None else as_float(rates[within])

    def at(self, counts: tuple[int, ...]) -> dict[int, float]:
        """Plain Python is left alone, since it may have no value beyond the run's length."""
        with suppress(TypeError):
            rates = np.asarray(jax.vmap(self._schedule)(np.array(counts, np.int32)))
            return dict(zip(counts, map(float, rates), strict=True))
        return {}


class ScheduleAsScheduler:
    """optax schedules, one for each injected rate."""

    def __init__(self, schedules: list[Any], set_rates: Callable[[list[float]], None]) -> None:
        self._tables, self._set_rates = list(map(Table, schedules)), set_rates
        self.load_state_dict({"count": 0})

    def step(self) -> None:
        self.load_state_dict({"count": self._count + 1})

    def state_dict(self) -> dict[str, int]:
        return {"count": self._count}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._count = state["count"]
        self._set_rates([table(self._count) for table in self._tables])

    def settings(self) -> dict[str, Any]:
        return self._some_rates

    @cached_property
    def _some_rates(self) -> dict[str, Any]:
        """A schedule is a function, so some of its values stand for it. They are rounded, since
        another machine may compute the last digit otherwise."""
        return {
            f"rate at step {count}" + f" of group {at}" * (at > 0): float(f"{rate:.3g}")
            for at, table in enumerate(self._tables)
            for count, rate in table.at(_SOME_COUNTS).items()
        }

    def can_replay(self) -> bool:
        return True

    def replay(self) -> None:
        self.load_state_dict(self.state_dict())


class InjectedSchedule:
    """Stands for a schedule inside the optax state, which steps and resumes by itself."""

    def step(self) -> None:
        return None

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: Any) -> None:
        return None
