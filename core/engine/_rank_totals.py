"""One update's weight and metrics, summed over ranks in one message on the device.

The update needs the total weight anyway. The metrics ride along, so that no later read of them
has to communicate.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hookcore.engine._eager import EagerTensors
from hookcore.engine._protocols import Communicator, Row

StartSum = Callable[[Any], Callable[[], Any]]
"""Starts summing a vector over ranks, in place, and returns a function that waits for it."""


class RankTotals:
    def __init__(self, tensors: EagerTensors, ranks: Communicator, start_sum: StartSum) -> None:
        self._tensors, self._ranks, self._start_sum = tensors, ranks, start_sum
        # All that any rank has had so far; they set the message's size.
        self._names: tuple[str, ...] = ("loss",)

    def start(self, rows: list[Row]) -> None:
        """Send the window's rows, which then travel during the last backward pass."""
        self._rows, names, stack = rows, self._names, self._tensors.stack
        found = [(row[0], dict(zip(own, row[1:], strict=True))) for (own, _), row in rows]
        self._new_names = {name for _, own in found for name in own}.difference(names)
        xp, shape = self._tensors.framework, [len(rows), len(names)]
        weights = stack([weight if it in own else 0.0 for weight, own in found for it in names])
        values = stack([own.get(it, 0.0) for _, own in found for it in names])
        products = xp.where(weights > 0, weights * values, xp.zeros_like(values))
        sums = [it.reshape(shape).sum(0) for it in (weights, products)]
        self._totals = xp.concat([*sums, stack([len(self._new_names)])])
        self._wait = self._start_sum(self._totals)

    def finish(self) -> tuple[Row, Any]:
        """One row for all ranks, and the total weight."""
        self._wait()
        if self._has_any_rank_new_names():
            everyone = self._ranks.all_gather(self._new_names)
            self._names = (*self._names, *sorted(set().union(*everyone)))
            self.start(self._rows)
            self._wait()
        count = len(self._names)
        weights, sums = self._totals[:count], self._totals[count:-1]
        samples = sum(size for (_, size), _ in self._rows) * self._ranks.world_size
        numbers = self._tensors.framework.concat([weights, sums / weights])
        return ((self._names, samples), numbers), weights[0]

    def _has_any_rank_new_names(self) -> bool:
        if self._tensors.is_on_host:
            return bool(self._totals[-1] > 0)
        # Looking at the totals would wait for the device; this overlaps its backward pass.
        return bool(self._ranks.maximum([len(self._new_names)])[0])
