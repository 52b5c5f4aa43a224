"""The steps of training, and the loop that `fit` makes of them. `Driver` calls the same steps.

before_run, [restore, after_resume]
  before_train_epoch
    before_train_iter, update (before_update), after_train_iter  -> boundary
  after_train_epoch                                              -> boundary
after_run or on_error, teardown
"""

from __future__ import annotations

from collections.abc import Collection
from time import perf_counter
from typing import Any

from hookcore._contracts.errors import ConfigError, whole_number
from hookcore._contracts.protocols import Row
from hookcore._data.marks import Marks
from hookcore._run.boundary import Boundary
from hookcore._run.run import Run
from hookcore._run.session import Session
from hookcore._run.signals import may_be_given_up
from hookcore._state.metrics import MOST_UNREAD

SECONDS_BETWEEN_READS = 3.0
"""If nothing has read the metrics for this long, the loop does, for the bar and `inspect`."""


class Training:
    def __init__(self, run: Run, max_epochs: int | None, max_iters: int | None) -> None:
        state = run.state
        if state.phase.task is not None:
            raise ConfigError(f"Training cannot start while the trainer is in {state.phase.task}.")
        self._run, self._data, self._fire = run, state.data, run.hooks.fire
        self._calls = run.hooks.calls
        self._progress, self._requests, self._phase = state.progress, state.requests, state.phase
        self._unread, self._is_alone = state.metrics.unread, state.engine.ranks.world_size == 1
        for name, limit in {"max_epochs": max_epochs, "max_iters": max_iters}.items():
            setattr(state.progress, name, None if limit is None else whole_number(name, limit))
        self._marks: Marks | None = None
        self._pace = None if self._is_alone else state.pace
        self._next_look, self._looks, self._read_step = 0.0, 0, 0
        run.check_ranks_agree("limits", (max_epochs, max_iters, state.optimizers.options))

    def read_from(self, train_data: Any, prefetch: int = 0) -> None:
        optimizers = self._run.state.optimizers
        feed = self._data.read_training_data(train_data, optimizers.options)
        feed.prefetch(prefetch)
        optimizers.options = optimizers.options._replace(accumulate=feed.window)
        self._fetch = self._run.hooks.timed(feed.fetch, "data")
        self._progress.iters_per_epoch = feed.iters_per_epoch

    def save_if_reading_fails(self, session: Session) -> None:
        """Other ranks could not be told, and would wait for this one in their update."""
        if session.saver and self._is_alone and self._data.feed is not None:
            random = self._run.state.random
            self._marks = self._data.marks = Marks(self._data.feed, random, self._fetch)
            self._save_before_the_read = session.save_before_the_read

    def loop(self, boundary: Boundary, until: int | None = None) -> bool:
        """With `until`: True if it has stopped just before that step's update."""
        progress, phase, update = self._progress, self._phase, self._run.updater.function()
        while not boundary.serve():
            if progress.is_at_max_iters():
                self.end_epoch()  # or the boundary would have ended the run
                continue
            if not progress.in_epoch:
                self.begin_epoch()
            while True:  # Python 3.11 would never optimise a loop with a condition here
                if not (batches := self.next_batches()):
                    self.end_epoch()
                    break
                self.begin_iter(batches)
                if until is not None and until == progress.step + 1:
                    return True
                if self.end_iter(update(phase.batches)):
                    break
        return False

    def begin_epoch(self) -> None:
        feed = self._data.feed
        self._progress.begin_epoch()
        if feed is not None:
            feed.begin(self._progress.epoch)
        if self._marks is not None:
            self._marks.forget()
        self._fire("before_train_epoch")
        if feed is not None:  # a hook may just have changed the data
            feed.measure()
            self._progress.iters_per_epoch = feed.iters_per_epoch

    @may_be_given_up
    def next_batches(self) -> list[Any]:
        """The next iteration's window; empty if the epoch's data has ended."""
        while True:
            fetch, marks, started = self._fetch, self._marks, perf_counter()
            try:
                batches = fetch() if marks is None or started < marks.due else marks.fetch()
            except BaseException as error:
                if marks is not None:
                    self._save_before_the_read(marks, error)
                raise
            self._progress.clock.data_seconds += perf_counter() - started
            if not (self._requests.excluded and batches and self.is_next_excluded()):
                return batches
            self._progress.windows += 1

    def is_next_excluded(self) -> bool:
        return (self._progress.epoch, self._progress.windows) in self._requests.excluded

    def begin_iter(self, batches: list[Any]) -> None:
        progress = self._progress
        progress.iter = progress.step
        progress.inner_iter = index = progress.windows
        progress.windows = index + 1
        self._phase.batches = batches
        if self._calls["before_train_iter"]:
            self._fire("before_train_iter")
        if self._pace is not None:
            self._pace.begin_update()

    def end_iter(self, rows: Collection[Row]) -> bool:
        """True if the boundary that follows has work to do."""
        progress = self._progress
        clock = progress.clock
        self._unread.append(rows)
        progress.step += 1
        clock.elapsed_before = clock.elapsed
        if self._pace is None:
            clock.elapsed = perf_counter() - clock.origin
        else:
            clock.elapsed = progress.agreed_time
            self._pace.end_update()
        if clock.elapsed >= self._next_look:
            self._look()
        self._fire("after_train_iter")
        return (
            self._requests.attention
            or len(self._unread) >= MOST_UNREAD
            or (progress.max_iters is not None and progress.step >= progress.max_iters)
        )

    def _look(self) -> None:
        """After the first two steps, and then every few seconds; on all ranks at the same step."""
        metrics, progress = self._run.state.metrics, self._progress
        self._looks += 1
        if self._looks <= 2:
            progress.spent.after_early_step(self._looks)
        elif metrics.last_finite_step() == self._read_step or not self._is_alone:
            self._requests.metrics = self._requests.attention = True
        if self._looks >= 2:
            self._next_look = progress.clock.elapsed + SECONDS_BETWEEN_READS
            self._read_step = (
                progress.step if self._requests.metrics else metrics.last_finite_step()
            )

    def end_epoch(self) -> None:
        if self._data.feed is not None:
            self._data.feed.fetch()  # lets a sampler run to its end, as a plain loop would
        self._phase.is_epoch_ending = True
        try:
            self._fire("after_train_epoch")
        finally:
            self._phase.is_epoch_ending = False
        self._progress.end_epoch()
