"""Where a run is, how far it may go, and the time that it has taken."""

import math
from time import perf_counter
from typing import Any

from hookcore._state.history import History
from hookcore._state.time_spent import REPEATED, TimeSpent

_SAVED = (
    *("epoch", "iter", "inner_iter", "step", "finished_epochs", "epoch_start_step"),
    *("in_epoch", "windows", "evaluated_step", "score"),
)


class Clock:
    """Seconds of training. The loop sets these; hooks read them."""

    __slots__ = (
        "data_seconds",
        "elapsed",
        "elapsed_before",
        "origin",
        "paused_seconds",
        "save_seconds",
    )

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
        self.save_seconds = 0.0
        """Time from the start of this call's latest save until `after_checkpoint`."""

    def now(self) -> float:
        """This rank's own reading of the run's time."""
        return perf_counter() - self.origin

    def advance_to(self, elapsed: float) -> None:
        self.elapsed_before, self.elapsed = self.elapsed, elapsed


class Progress:
    """The trainer's counters are views of these, and `TrainerView` explains them."""

    def __init__(self) -> None:
        self.max_epochs: int | None = None
        self.max_iters: int | None = None
        self.iters_per_epoch: int | None = None
        self.clock, self._earlier_data_seconds = Clock(), 0.0
        self.spent = TimeSpent(lambda: self._earlier_data_seconds + self.clock.data_seconds)
        self.reset()

    def reset(self) -> None:
        self.epoch = self.iter = self.inner_iter = self.step = 0
        self.finished_epochs = self.epoch_start_step = 0
        self.in_epoch = False
        self.windows = 0
        """How many windows of batches this epoch has used, with any that were left out."""
        self.evaluated_step: int | None = None
        self.score: dict[str, Any] | None = None
        self.owed: str | None = None
        """In a checkpoint whose evaluation was cut short: the stop's reason, or else ""."""
        self.planned_step: int | None = None
        """The latest step whose checkpoint the unbroken run would have too."""
        self.resume_step: int | None = None
        self.has_new_course = False
        self.history = History()
        self.start_clock(0.0)

    def start_clock(self, elapsed: float) -> None:
        self._earlier_data_seconds += self.clock.data_seconds
        self.clock = Clock(elapsed)
        self.agreed_time = elapsed
        """The latest of all ranks' clocks, at their last boundary."""

    def begin_epoch(self) -> None:
        self.epoch, self.in_epoch = self.finished_epochs, True
        self.iter = self.epoch_start_step = self.step
        self.inner_iter = self.windows = 0

    def end_epoch(self) -> None:
        self.finished_epochs, self.in_epoch = self.epoch + 1, False

    def total_iters(self) -> int | None:
        per_epoch, epochs = self.iters_per_epoch, self.max_epochs
        limits = (self.max_iters, per_epoch * epochs if per_epoch and epochs else None)
        return min(filter(None, limits), default=None)

    def is_at_max_iters(self) -> bool:
        return self.max_iters is not None and self.step >= self.max_iters

    def place(self) -> tuple[Any, ...]:
        """What tells two boundaries apart."""
        return self.step, self.in_epoch, self.evaluated_step

    def score_of_this_step(self) -> dict[str, Any] | None:
        score = self.score
        is_current = score and score["step"] == self.step and math.isfinite(score["value"])
        return score if is_current else None

    def state_dict(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in _SAVED}
        limits = [self.max_epochs, self.max_iters]  # for a replay; a resume has its own
        saved["planned_step"], totals = self.planned_step, self.spent.totals()
        saved["spent"] = {part: totals[part] for part in REPEATED}
        return {**saved, "elapsed": self.clock.elapsed, "owed": self.owed, "limits": limits}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            setattr(self, name, state[name])
        self.owed, self.planned_step = state.get("owed"), state.get("planned_step", self.step)
        self.start_clock(state["elapsed"])
        self.spent.at_checkpoint = state.get("spent")
