"""What hooks have asked for. None of it is saved: a boundary serves it before it saves."""

from collections.abc import Sequence

from hookcore._contracts.protocols import Communicator


class Requests:
    def __init__(self) -> None:
        self.signal = 0
        """The signal that this process has received."""
        self.reset()

    def reset(self) -> None:
        self.excluded: set[tuple[int, int]] = set()
        """The epoch and the place in it of each iteration that is to be left out."""
        self.rolled_back_from: int | None = None
        self.drop()

    def drop(self) -> None:
        self.attention = False
        """Whether the next boundary has work. Other threads and signal handlers set it too."""
        self.evaluation = self.checkpoint = False
        self.stop_reason: str | None = None
        self.rollback_before: int | None = None

    def wake(self) -> None:
        self.attention = True

    def agree(self, ranks: Communicator, more: Sequence[float]) -> Sequence[float]:
        """Make every rank's requests those of all, in one small message that also finds the
        largest of each of `more`."""
        stop, roll_back = self.stop_reason is not None, self.rollback_before is not None
        agreed = ranks.maximum([self.evaluation, self.checkpoint, stop, roll_back, *more])
        self.evaluation, self.checkpoint, stop, roll_back = map(bool, agreed[:4])
        if stop:
            self.stop_reason = next(filter(None, ranks.all_gather(self.stop_reason)))
        if roll_back:
            asked = ranks.all_gather(self.rollback_before)
            self.rollback_before = min(step for step in asked if step is not None)
        return agreed[4:]
