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
        self.is_too_late = False
        """Whether the call's last boundary has been served."""
        self.too_late: str | None = None
        """The request that has come after it."""
        self.drop()

    def drop(self) -> None:
        self.attention = False
        """Whether the next boundary has work. Other threads and signal handlers set it too."""
        self.evaluation = self.checkpoint = False
        self.metrics = False
        """Whether to read the metrics, for those who watch a run with slow steps."""
        self.is_planned = False
        """Whether the unbroken run would ask for this checkpoint too."""
        self.stop_reason: str | None = None
        self.is_paused = False
        """Whether the stop ends only this call, and so gets no last evaluation."""
        self.rollback_before: int | None = None

    def drop_for_rollback(self) -> None:
        """A pause is about this call, and not about the steps that are taken back."""
        reason = self.stop_reason if self.is_paused else None
        self.drop()
        self.stop_reason, self.is_paused = reason, reason is not None

    def stop(self, reason: str, *, pause: bool = False) -> None:
        """The first reason stays, but a real stop takes the place of a pause."""
        if self.stop_reason is None or (self.is_paused and not pause):
            self.stop_reason, self.is_paused = reason, pause

    def wake(self) -> None:
        self.attention = True

    def agree(self, ranks: Communicator, more: Sequence[float]) -> Sequence[float]:
        """Make every rank's requests those of all, in one small message that also finds the
        largest of each of `more`."""
        stop, roll_back = self.stop_reason is not None, self.rollback_before is not None
        checkpoint = self.checkpoint + self.is_planned
        agreed = ranks.maximum([self.evaluation, checkpoint, stop, roll_back, *more])
        self.evaluation, self.checkpoint, stop, roll_back = map(bool, agreed[:4])
        self.is_planned = agreed[1] > 1
        if stop:
            everyone, self.stop_reason = ranks.all_gather((self.stop_reason, self.is_paused)), None
            for reason, pause in everyone:
                if reason:
                    self.stop(reason, pause=pause)
        if roll_back:
            asked = ranks.all_gather(self.rollback_before)
            self.rollback_before = min(step for step in asked if step is not None)
        return agreed[4:]
