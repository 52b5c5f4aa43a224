"""Where a run's time has gone, over all its attempts. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter

from hookcore._folder.attempts import TIME_PARTS

REPEATED = ("train", "data", "evaluation")
"""The parts that are spent again when a run goes back to a checkpoint."""


class TimeSpent:
    """Time belongs to the innermost part that is open, and otherwise to training. So the parts
    add up to the wall time, and an iteration pays nothing for them."""

    def __init__(self, data_seconds: Callable[[], float]) -> None:
        """`data_seconds` is a running total of the waits for training data."""
        self._data_seconds = data_seconds
        self.before_fit = 0.0
        """What building the trainer has taken, which its first attempt starts with."""
        self.at_checkpoint: Mapping[str, float] | None = None
        """The `REPEATED` parts as of the checkpoint that has just been loaded, if it has them."""
        self._start_from({})

    def begin_attempt(self) -> None:
        self._start_from({"start": self.before_fit})
        self.before_fit, self.at_checkpoint = 0.0, None

    def _start_from(self, totals: Mapping[str, float]) -> None:
        self._open, self._data_before = ["start"], self._data_seconds()
        # One tuple, since another thread reads it.
        self._booked = dict.fromkeys(TIME_PARTS, 0.0) | dict(totals), "start", perf_counter()
        self._first_step: tuple[float, float] | None = None
        self._train_before = 0.0

    def totals(self) -> dict[str, float]:
        booked, part, since = self._booked
        totals = {**booked, part: booked[part] + perf_counter() - since}
        data = min(self._data_seconds() - self._data_before, totals["train"])
        return {**totals, "train": totals["train"] - data, "data": totals["data"] + data}

    def book(self, changes: Mapping[str, float] | None = None) -> None:
        totals, self._data_before = self.totals(), self._data_seconds()
        for part, change in (changes or {}).items():
            totals[part] += change
        self._booked = totals, self._open[-1], perf_counter()

    @contextmanager
    def on(self, part: str) -> Iterator[None]:
        self._open.append(part)
        self.book()
        try:
            yield
        finally:
            self._open[1:] = self._open[1:-1]
            self.book()

    def begin_training(self, earlier: Mapping[str, float]) -> None:
        """`earlier` has the totals of the attempts before this one."""
        self._open[0] = "train"
        self.book(earlier)
        self._train_before = self.totals()["train"]

    def end_training(self) -> None:
        """A host may still save the run, long afterwards."""
        self._open[0] = "start"
        self.book()

    def go_back(self, kept: Mapping[str, float] | None, *, loses_steps: bool) -> None:
        """To a checkpoint at which the totals were `kept`."""
        totals = self.totals()
        changes = {it: kept[it] - totals[it] for it in REPEATED} if kept is not None else {}
        # The record of a killed attempt may also be a moment older than its last checkpoint.
        changes = {part: it for part, it in changes.items() if (it < 0) == loses_steps}
        self.book({**changes, "lost": -sum(it for it in changes.values() if it < 0)})
        self._train_before, self._first_step = self.totals()["train"], None

    def after_early_step(self, count: int) -> None:
        """The first step of an attempt also compiles. What it takes more than the second is part
        of the start."""
        train = self.totals()["train"]
        if count == 1:
            self._first_step = train - self._train_before, train
        elif self._first_step is not None:
            first, until_then = self._first_step
            extra = max(0.0, first - (train - until_then))
            self.book({"train": -extra, "start": extra})
