"""The one training loop.

    before_run, [restore, after_resume]
      before_train_epoch
        before_train_iter, update (before_update), after_train_iter  -> boundary
      after_train_epoch                                              -> boundary
    after_run or on_error, teardown

At a boundary the ranks agree on what hooks and signals have asked for, and then the loop rolls
back, evaluates, saves and stops, in that order.
"""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from hookcore._checkpoint.contents import Saved
from hookcore._checkpoint.run_folder import Resume, RunFolder
from hookcore._checkpoint.saver import Saver
from hookcore._contracts.errors import NonFiniteError, warn
from hookcore._run import passes as _passes
from hookcore._run.signals import Signals, exception_for
from hookcore._state.clock import Clock
from hookcore._state.metrics import MOST_UNREAD

if TYPE_CHECKING:
    from hookcore._data.feed import Feed
    from hookcore._trainer import BaseTrainer
    from hookcore.engine import Row, Source

_log = logging.getLogger("hookcore")


class Run:
    """One call of `fit`, or one stretch of a loop that the user keeps (then without a feed)."""

    def __init__(self, trainer: BaseTrainer, feed: Feed | None, val_source: Source | None) -> None:
        self._trainer, self._feed, self._val_source = trainer, feed, val_source
        self._ranks, self._fire = trainer._engine.ranks, trainer._dispatcher.fire
        self._folder = RunFolder(trainer.work_dir, self._ranks, trainer._checkpoint_policy)
        self._saver = self._folder.store and Saver(trainer, self._folder.store, self._folder.mirror)
        self._signals = Signals(lambda: setattr(trainer, "_attention", True))
        self._signal = 0
        self._agreed_time = 0.0
        self._saved_at: tuple[Any, ...] | None = None

    @contextmanager
    def session(self, resume: Resume) -> Iterator[None]:
        """Everything from `before_run` to `teardown`, around the loop itself."""
        trainer = self._trainer
        with ExitStack() as cleanup:
            checkpoint = self._folder.open(resume, cleanup)
            cleanup.enter_context(self._signals.deferred())
            cleanup.enter_context(trainer._engine.weights.training())
            for rates in trainer._rates.values():
                cleanup.enter_context(rates.active())
            cleanup.callback(self._close)
            earlier = self._prepare(goes_on=checkpoint is None and resume is not False)
            with trainer._running("fit"), self._folder.mirroring(self._signals):
                if checkpoint is not None:
                    self._restore(checkpoint)
                elif earlier is not None:
                    self._go_on(earlier)
                self._agreed_time = trainer.clock.elapsed
                try:
                    yield
                    trainer.metrics.read()
                except BaseException as error:
                    self._finish_writing(error)
                    raise
                if self._saver:
                    self._saver.wait()

    def train(self, feed: Feed) -> None:
        trainer = self._trainer
        while not self.boundary():
            if self._is_at_max_iters():
                self.end_epoch()  # or the boundary would have ended the run
                continue
            if not trainer._in_epoch:
                self.begin_epoch()
            if self._iterate(feed):
                self.end_epoch()

    def begin_epoch(self) -> None:
        trainer = self._trainer
        trainer.epoch, trainer._in_epoch = trainer.finished_epochs, True
        trainer.iter = trainer.epoch_start_step = trainer.step
        trainer.inner_iter = trainer._windows = 0
        if self._feed is not None:
            self._feed.begin(trainer.epoch)
        self._fire("before_train_epoch")
        if self._feed is not None:  # a hook may just have changed the data
            self._feed.measure()
            trainer.iters_per_epoch = self._feed.iters_per_epoch

    def end_epoch(self) -> None:
        trainer = self._trainer
        if self._feed is not None:
            self._feed.fetch()  # lets a sampler run to its end, as a plain loop would
        trainer._train_phase = "epoch"
        try:
            self._fire("after_train_epoch")
        finally:
            trainer._train_phase = "train"
        trainer.finished_epochs, trainer._in_epoch = trainer.epoch + 1, False

    def _iterate(self, feed: Feed) -> bool:
        """Run iterations until a boundary has work to do. True if the epoch's data has ended.

        This is the hot path: all is looked up beforehand, and hooks are called in line.
        """
        trainer, dispatcher = self._trainer, self._trainer._dispatcher
        before, after = (dispatcher.calls[f"{when}_train_iter"] for when in ("before", "after"))
        fetch, update = dispatcher.timed(feed.fetch, "data"), self._update_function()
        record, excluded, clock = trainer.metrics._unread.append, trainer._excluded, trainer.clock
        step, alone = trainer.step, self._ranks.world_size == 1
        horizon = min(step + MOST_UNREAD, trainer.max_iters or step + MOST_UNREAD)
        while True:
            started = perf_counter()
            batches = fetch()
            clock.data_seconds += perf_counter() - started
            if not batches:
                return True
            inner_iter = trainer._windows
            trainer._windows = inner_iter + 1
            if excluded and (trainer.epoch, inner_iter) in excluded:
                continue
            trainer.iter, trainer.inner_iter, trainer.batches = step, inner_iter, batches
            for call in before:
                try:
                    call(trainer)
                except BaseException as error:
                    dispatcher.blame(error, "before_train_iter", call)
                    raise
            record(update(trainer.batches))
            trainer.step = step = step + 1
            clock.elapsed_before = clock.elapsed
            clock.elapsed = perf_counter() - clock.origin if alone else self._agreed_time
            for call in after:
                try:
                    call(trainer)
                except BaseException as error:
                    dispatcher.blame(error, "after_train_iter", call)
                    raise
            if trainer._attention or step >= horizon:
                return False

    def tick(self) -> None:
        """Advance the clock for an iteration that ran outside `_iterate`."""
        clock = self._trainer.clock
        clock.advance_to(clock.now() if self._ranks.world_size == 1 else self._agreed_time)

    def _update_function(self) -> Callable[[list[Any]], Collection[Row]]:
        trainer, dispatcher = self._trainer, self._trainer._dispatcher
        update = trainer._updater.function()
        if not dispatcher.is_timed:
            return update
        update = dispatcher.timed(update, "step")
        wait = dispatcher.timed(trainer.synchronize, "device wait")

        def update_and_wait(batches: list[Any]) -> Collection[Row]:
            rows = update(batches)
            wait()
            return rows

        return update_and_wait

    # Boundaries

    def boundary(self, *, is_last: bool = False) -> bool:
        """Serve what has been requested. True if the run is over."""
        trainer = self._trainer
        trainer._attention = self._ranks.world_size > 1  # ranks agree after every iteration
        self._agree()
        if trainer._rollback_before is not None:
            self._roll_back(trainer._rollback_before)
            return self.boundary()
        if len(trainer.metrics._unread) >= MOST_UNREAD:
            trainer.metrics.read()
        at_limit = is_last or self._is_at_limit()
        started = perf_counter()
        if trainer._eval_requested or ((at_limit or trainer.stop_reason) and trainer.step):
            self._evaluate()
        ending = at_limit or trainer.stop_reason is not None
        is_unsaved = self._saved_at != self._place() and trainer.step > 0
        if trainer._checkpoint_requested or ((ending or self._signal) and is_unsaved):
            self._save()
        trainer.clock.paused_seconds += perf_counter() - started
        if self._signal:
            if self._saver:
                self._saver.wait()
            raise exception_for(self._signal)
        if trainer.stop_reason is not None and not ending:  # asked for in after_checkpoint
            return self.boundary()
        return ending

    def _agree(self) -> None:
        """One small message that makes every rank's requests those of all."""
        trainer = self._trainer
        own = (
            trainer._eval_requested,
            trainer._checkpoint_requested,
            trainer.stop_reason is not None,
            trainer._rollback_before is not None,
            self._signals.received,
            trainer.clock.now(),
            *(self._saver.status() if self._saver else (False, False)),
        )
        evaluate, save, stop, roll_back, signal, self._agreed_time, busy, failed = (
            self._ranks.maximum(own)
        )
        trainer._eval_requested, trainer._checkpoint_requested = bool(evaluate), bool(save)
        self._signal = int(signal)
        if stop:
            trainer.stop_reason = next(filter(None, trainer.all_gather(trainer.stop_reason)))
        if roll_back:
            asked = trainer.all_gather(trainer._rollback_before)
            trainer._rollback_before = min(step for step in asked if step is not None)
        elif self._saver and self._saver.poll(bool(busy), bool(failed)):
            self._agree()  # after_checkpoint has run, and may have asked for more

    def _is_at_max_iters(self) -> bool:
        return self._trainer.max_iters is not None and self._trainer.step >= self._trainer.max_iters

    def _is_at_limit(self) -> bool:
        trainer = self._trainer
        if trainer.max_epochs is not None and trainer.finished_epochs >= trainer.max_epochs:
            return True
        # An epoch whose last iteration is also the run's last still gets its end.
        return self._is_at_max_iters() and not (trainer._in_epoch and trainer.data_exhausted())

    def _place(self) -> tuple[Any, ...]:
        return self._trainer.step, self._trainer._in_epoch, self._trainer._evaluated_step

    def _evaluate(self) -> None:
        trainer = self._trainer
        if self._val_source is not None and trainer._evaluated_step != trainer.step:
            trainer.metrics.read()
            trainer._evaluated_step = trainer.step
            _passes.evaluate(trainer, trainer.val_data, self._val_source, "val")
            self._agree()
        trainer._eval_requested = False

    def _save(self) -> None:
        trainer = self._trainer
        if self._saver:
            self._saver.wait()
            trainer._checkpoint_requested = False
            self._saver.save(self._data_state())
            self._saved_at = self._place()
            self._agree()
        else:
            trainer._checkpoint_requested = False

    def _finish_writing(self, error: BaseException) -> None:
        if self._saver and not self._signals.is_impatient:
            try:
                self._saver.wait_alone()
            except Exception as also:
                error.add_note(f"The checkpoint that was being written failed too: {also}")

    # Starting, and starting again

    def _prepare(self, *, goes_on: bool) -> dict[str, Any] | None:
        """Start from nothing, unless this trainer goes on from an earlier call without a file."""
        trainer = self._trainer
        trainer._reset_requests()
        trainer.metrics._excuse_all = trainer._update_options.skip_nonfinite
        if goes_on and trainer.step:
            hooks = trainer._stateful_hooks()
            return {name: copy.deepcopy(hook.state_dict()) for name, hook in hooks.items()}
        trainer._start_afresh()
        return None

    def _go_on(self, hook_states: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.clock = Clock(trainer.clock.elapsed)
        with suppress(NonFiniteError):  # it was raised by the call in which it happened
            trainer.metrics.read()
        for name, hook in trainer._stateful_hooks().items():
            trainer._dispatcher.call(hook, "load_state_dict", hook_states[name])
        differences = self._data_differences(trainer._data_state)
        if differences and trainer._in_epoch:
            warn(f"Going on in the middle of an epoch, but {'; '.join(differences)}.")
        self._resume(trainer._data_state if trainer._in_epoch or not differences else {}, True)

    def _restore(self, checkpoint: Path) -> None:
        trainer = self._trainer
        saved = Saved(trainer, checkpoint)
        saved.restore(self._data_differences(saved.own))
        self._agreed_time = trainer.clock.elapsed
        is_own = self._folder.store and checkpoint.parent == self._folder.store.root
        self._saved_at = self._place() if is_own else None
        if trainer.is_main:
            _log.info("Resumed at step %d from %s", trainer.step, checkpoint)
        self._resume(saved.own, saved.same_ranks)

    def _resume(self, data: dict[str, Any], same_ranks: bool) -> None:
        trainer = self._trainer
        trainer.resume_step = trainer.step
        # What before_run has asked for was meant for step 0.
        trainer._eval_requested = trainer._checkpoint_requested = False
        with trainer._random.forked():  # the unbroken run makes no draws here
            self._fire("after_resume")
        # After the hooks, which give samplers their epoch.
        if self._feed is not None and data.get("train data"):
            self._feed.load(data["train data"], same_ranks=same_ranks)
        elif self._feed is not None:
            self._feed.begin(trainer.epoch)
        if self._val_source is not None and data.get("val data") and same_ranks:
            self._val_source.load(data["val data"])

    def _roll_back(self, before_step: int) -> None:
        trainer = self._trainer
        if self._saver:
            with suppress(NonFiniteError):  # the trouble may have reached the pending save
                self._saver.wait()
        checkpoint = self._folder.newest_before(before_step)
        excluded = trainer._excluded
        trainer._reset_requests()
        trainer._excluded, trainer.rolled_back_from = excluded, trainer.step
        self._restore(checkpoint)
        trainer.rolled_back_from = None

    def _data_differences(self, data: dict[str, Any]) -> list[str]:
        saved = data.get("train data")
        return self._feed.differences(saved) if self._feed and saved else []

    def _data_state(self) -> dict[str, Any]:
        val_source = self._val_source
        return {
            "train data": self._feed and self._feed.state(),
            "val data": val_source and val_source.state_between_passes(),
        }

    def _close(self) -> None:
        self._trainer._data_state = {}
        with suppress(Exception):  # a loader that has just failed may have no state to give
            self._trainer._data_state = self._data_state()
        for holder in (self._feed, self._val_source):
            if holder is not None:
                holder.close()
        self._trainer._engine.writer.release()
