"""Finding the rank that the others wait for."""

from collections.abc import Mapping
from statistics import median
from time import perf_counter

from hookcore._contracts.protocols import Communicator, Step


class Pace:
    """All ranks take equally long for an iteration, since the quick ones wait in its messages.
    So each measures only what it does alone: its data and hooks, and its forward passes."""

    def __init__(self, ranks: Communicator, steps: Mapping[str, Step]) -> None:
        self._ranks, self._steps = ranks, steps
        self.reset()

    def reset(self) -> None:
        self._outside = self._forward = 0.0
        self._since: float | None = None
        self._update_began = 0.0
        self._updates, self._next_comparison = 0, 8
        self.slowest: tuple[int, float] | None = None
        """The rank, and by how many seconds it is behind the others."""

    def go_on_alone(self) -> None:
        self._since = perf_counter()

    def meet(self) -> None:
        if self._since is not None:
            self._outside += perf_counter() - self._since
        self._since = None

    def begin_update(self) -> None:
        self.meet()
        self._update_began = perf_counter()

    def end_update(self) -> None:
        ended = min((it.forward_ended_at for it in self._steps.values()), default=0.0)
        self._forward += max(0.0, ended - self._update_began)
        self._updates += 1
        if self._updates == 1:  # which also starts the loaders, and compiles
            self._outside = self._forward = 0.0
        self.go_on_alone()

    def compare(self, *, is_ending: bool) -> None:
        """All ranks call it at each boundary. It sends a message ever less often."""
        if self._updates < 2 or not (is_ending or self._updates >= self._next_comparison):
            return
        self._next_comparison = 2 * self._updates
        outside, forward = map(
            _behind, zip(*self._ranks.all_gather((self._outside, self._forward)), strict=True)
        )
        # A sharded forward pass waits for a rank that has begun late, and so blames the others.
        self.slowest = outside if 2 * outside[1] >= forward[1] else forward


def _behind(seconds: tuple[float, ...]) -> tuple[int, float]:
    rank = seconds.index(max(seconds))
    return rank, seconds[rank] - median(seconds[:rank] + seconds[rank + 1 :])
