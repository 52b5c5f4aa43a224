"""One update's weight and metrics, summed over ranks on the device.

The update needs the total weight anyway. The metrics ride along, so that no later read of them
has to communicate.
"""

from __future__ import annotations

from typing import Any

from hookcore._contracts.protocols import Communicator, Row
from hookcore._data.outputs import names_with
from hookcore._data.sizes import Doubt, SizeCheck, doubt_in
from hookcore._eager.model import EagerTensors
from hookcore._eager.replicas import Replicas


class RankTotals:
    def __init__(self, tensors: EagerTensors, ranks: Communicator, data_ranks: int) -> None:
        self._tensors, self._ranks, self._data_ranks = tensors, ranks, data_ranks
        self.names: tuple[str, ...] = ("loss",)
        """The metrics that any rank has had so far; they set the message's size."""
        self.with_gradient: frozenset[int] = frozenset()
        """The places in the optimizer at which any rank has a gradient."""
        self._told: object = None
        self._doubt: Doubt | None = None

    def sum(
        self, rows: list[Row], with_gradient: frozenset[int], replicas: Replicas | None
    ) -> tuple[Row, Any]:
        """One row for all ranks, and the total weight. This also finishes `replicas`' pass."""
        found = [(row[0], dict(zip(own, row[1:], strict=True))) for (own, _), row in rows]
        new_names = {name for _, own in found for name in own}.difference(self.names)
        doubts = {doubt_in(own) for (own, _), _ in rows}
        # These seldom change, so they are sent only when they have.
        has_news = bool(new_names) or (with_gradient, doubts) != self._told
        totals = self._summed(self._message(found, has_news), replicas)
        if self._has_any_rank_news(totals, has_news):
            news = self._ranks.all_gather((new_names, with_gradient, doubts))
            names, places, all_doubts = zip(*news, strict=True)
            self._told, self.with_gradient = (with_gradient, doubts), frozenset().union(*places)
            self._doubt = SizeCheck().add(it for own in all_doubts for it in own)
            if any(names):
                self.names = (*self.names, *sorted(set().union(*names)))
                totals = self._summed(self._message(found, False), None)
        count = len(self.names)
        weights, sums = totals[:count], totals[count:-1]
        samples = sum(size for (_, size), _ in rows) * self._data_ranks
        numbers = self._tensors.framework.concat([weights, sums / weights])
        return ((names_with(self.names, self._doubt), samples), numbers), weights[0]

    def _message(self, found: list[tuple[Any, dict[str, Any]]], has_news: bool) -> Any:
        """Each metric's weight, each one's weighted sum, and the flag."""
        names, stack, xp = self.names, self._tensors.stack, self._tensors.framework
        weights = stack([weight if it in own else 0.0 for weight, own in found for it in names])
        values = stack([own.get(it, 0.0) for _, own in found for it in names])
        sums = [weights, xp.where(weights > 0, weights * values, xp.zeros_like(values))]
        if len(found) > 1:
            sums = [it.reshape([len(found), len(names)]).sum(0) for it in sums]
        return xp.concat([*sums, stack([float(has_news)])])

    def _summed(self, message: Any, replicas: Replicas | None) -> Any:
        if replicas is not None:
            if replicas.can_carry(message):
                return replicas.finish(message) * self._ranks.world_size
            replicas.finish()
        self._tensors.framework.distributed.all_reduce(message)
        return message

    def _has_any_rank_news(self, totals: Any, has_news: bool) -> bool:
        if self._tensors.is_on_host:
            return bool(totals[-1].item())
        # Looking at the totals would wait for the device; this overlaps its backward pass.
        return bool(self._ranks.maximum([has_news])[0])
