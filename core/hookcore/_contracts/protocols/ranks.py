"""Messages between processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Communicator:
    """Small messages between ranks, on the CPU. This base class serves a single process."""

    rank = 0
    world_size = 1

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        """The largest of each value over all ranks."""
        return values

    def maximum_later(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        """Send now, and wait for `maximum` only when the result is called."""
        largest = self.maximum(values)
        return lambda: largest

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.all_gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def before_gradients(self) -> None:
        """The framework is about to send gradients, perhaps with a shorter time-out than ours."""

    def abandon(self) -> None:
        """This rank is leaving with an error: see that the others do not wait for it."""


class DataRanks(Communicator):
    """The ranks as the data sees them: those that work together on the same samples are one.

    Every process takes part in each message. `of_each` has each process's data rank.
    """

    def __init__(self, processes: Communicator, of_each: Sequence[int]) -> None:
        self._processes, self.of_each = processes, list(of_each)
        self.rank, self.world_size = of_each[processes.rank], max(of_each) + 1
        self._firsts = [self.of_each.index(it) for it in range(self.world_size)]

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        return self._processes.maximum(values)

    def maximum_later(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        return self._processes.maximum_later(values)

    def all_gather(self, value: T) -> list[T]:
        """The value of each data rank's first process."""
        is_heard = self._processes.rank in self._firsts
        everyone = self._processes.all_gather([value] if is_heard else [])
        return [everyone[it][0] for it in self._firsts]

    def broadcast(self, value: T) -> T:
        return self._processes.broadcast(value)
