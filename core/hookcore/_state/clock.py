"""The time that a run has taken."""

from time import perf_counter


class Clock:
    """Seconds of training. The loop sets these; hooks read them."""

    __slots__ = ("data_seconds", "elapsed", "elapsed_before", "origin", "paused_seconds")

    def __init__(self, elapsed: float = 0.0) -> None:
        self.origin = perf_counter() - elapsed
        self.elapsed = elapsed
        """Time from the run's start to its latest update, over all resumes; equal on all ranks."""
        self.elapsed_before = elapsed
        """What `elapsed` was one iteration earlier."""
        self.data_seconds = 0.0
        """Time that this call of `fit` has waited for training data."""
        self.paused_seconds = 0.0
        """Time that this call of `fit` has spent on evaluation and checkpoints."""

    def now(self) -> float:
        """This rank's own reading of the run's time."""
        return perf_counter() - self.origin

    def advance_to(self, elapsed: float) -> None:
        self.elapsed_before, self.elapsed = self.elapsed, elapsed
