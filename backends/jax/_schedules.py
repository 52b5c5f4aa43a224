"""optax schedules, read on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_BLOCK = 1024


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


class InjectedSchedule:
    """Stands for a schedule inside the optax state, which steps and resumes by itself."""

    def step(self) -> None:
        return None

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: Any) -> None:
        return None
