"""What surrounds training: its folder and signals, and how it is saved."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from hookcore._checkpoint.contents import check_storable
from hookcore._checkpoint.run_folder import Resume, RunFolder
from hookcore._checkpoint.saver import Saver
from hookcore._checkpoint.store import step_of
from hookcore._contracts.contents import EVALUATION_WEIGHTS, LEFT_OUT, WEIGHTS, Contents
from hookcore._contracts.errors import NonFiniteError, warn
from hookcore._data.marks import Marks
from hookcore._hook.base import VAL_STAGES
from hookcore._run.control import STOP_REASON, Control
from hookcore._run.run import Run
from hookcore._run.signals import Signals, exception_for
from hookcore._run.start import Start
from hookcore._state.data import TRAIN, VAL
from hookcore._state.registry import fixed

_log = logging.getLogger("hookcore")

_OF_THE_MODEL = (WEIGHTS, "model", "optimizers", LEFT_OUT, EVALUATION_WEIGHTS, "reshaped")
_OF_THE_USER = ("optimizers", "model", "hooks", "registered")


class Host(NamedTuple):
    """What another trainer keeps for itself. `Driver` explains each."""

    save: Callable[[dict[str, Any]], Path | None] | None = None
    signals: bool = False
    seeding: bool = False


class Session:
    def __init__(self, run: Run, host: Host) -> None:
        self._run, self._state, self._host = run, run.state, host
        engine, wake = run.state.engine, run.state.requests.wake
        policy = None if host.save else run.state.checkpoint_policy
        self._folder = folder = RunFolder(run.work_dir, engine.ranks, policy)
        self.control = Control(run.state, run.work_dir)
        self.saver = folder.store and Saver(
            engine, folder.store, folder.mirror, wake, self.committed
        )
        self.signals = Signals(run.state.requests, is_alone=engine.ranks.world_size == 1)
        self._start = Start(run, seeds=not host.seeding)
        self._saved_at: tuple[Any, ...] | None = None
        self._latest: object = "the host's checkpoint"
        self.was_save_requested = False
        self._save_began: float | None = None

    @contextmanager
    def open(self, resume: Resume | Mapping[str, Any]) -> Iterator[None]:
        """Everything from `before_run` to `teardown`, around the loop itself."""
        state, signals, is_given = self._state, self.signals, isinstance(resume, Mapping)
        with ExitStack() as cleanup:
            checkpoint = self._folder.open(isinstance(resume, Mapping) or resume, cleanup)
            if not self._host.signals:
                cleanup.enter_context(signals.deferred())
            cleanup.callback(state.data.close)
            start = self._start.prepare(resume, checkpoint)
            cleanup.enter_context(state.training())
            cleanup.callback(state.engine.writer.release)
            with (
                self._run.call("fit"),
                self._folder.mirroring(state.requests.wake, signals.is_impatient),
                state.optimizers.training(),
            ):
                leaves_out = bool(self.saver) and not state.checkpoint_policy.save_frozen
                state.weights.begin_run(leaves_out=leaves_out)
                start()
                if is_given or self._folder.holds(checkpoint):
                    self._saved_at = state.progress.place()
                self._folder.note_start(checkpoint, state.progress.step)
                self._folder.note_config(state.config)
                self._try_saving()
                cleanup.enter_context(self.control.listening())
                try:
                    yield
                    state.metrics.read()
                except BaseException as error:
                    self._finish_writing(error)
                    raise
                self.wait()
                self._comment()
                state.requests.checkpoint = False
            if state.requests.checkpoint or state.requests.rollback_before is not None:
                warn("A hook has asked for a checkpoint or a rollback after the run's end.")
            if self.saver:
                state.weights.mark()

    def _comment(self) -> None:
        """On a run that had nothing left to do."""
        progress, reason = self._state.progress, self._state.requests.stop_reason
        is_said = self._state.engine.ranks.rank == 0 and not self._state.phase.is_trial
        if progress.step == progress.resume_step and is_said:
            why = (
                f"it was stopped ({reason})"
                if reason
                else "it is at its limit. Raise that to train on"
            )
            doubt = (
                " Nothing shows whether it had this data. For another experiment choose another "
                'work_dir, or pass resume="restart".'
            )
            message = "fit has made no update. The run is finished at step %d: %s.%s"
            _log.warning(message, progress.step, why, doubt * self._start.is_unchecked)

    # Saving

    def _try_saving(self) -> None:
        """State that cannot be stored is found now, and not after the first epoch."""
        if self.saver:
            with self._state.random.forked():
                check_storable(self._run.registry.attempt(_OF_THE_USER), self._state.engine)

    def has_unsaved_work(self) -> bool:
        return self._saved_at != self._state.progress.place() and self._state.progress.step > 0

    def save(self, earlier: Contents | None = None) -> None:
        """`earlier` has parts that stand in for the present ones."""
        state, progress = self._state, self._state.progress
        self.wait()
        is_from_outside = state.requests.stop_reason == STOP_REASON
        self.was_save_requested = state.requests.checkpoint or is_from_outside
        state.requests.checkpoint, self._save_began = False, perf_counter()
        if self._host.save is not None:
            if path := self._host.save(self.state_for_host().merged()):
                self.committed(Path(path))
            self.control.saved(progress.step, self._latest)
        elif self.saver:
            facts = {
                "backend": state.engine.name,
                "step": progress.step,
                "epoch": progress.epoch,
                "world_size": state.engine.ranks.world_size,
                "score": None if earlier else progress.score_of_this_step(),
                "config": state.config,
                "origin": self._folder.origin,
            }
            self._folder.check_is_there()
            add_files = self.add_files if self._run.hooks.calls["before_checkpoint"] else None
            self.saver.save(
                partial(self._collect, earlier), facts, state.checkpoint_policy, add_files
            )
        self._saved_at = progress.place()

    def committed(self, path: Path) -> None:
        step, self._latest = step_of(path.name), path
        if self._save_began is not None:
            self._state.progress.clock.save_seconds = perf_counter() - self._save_began
        self.control.saved(self._state.progress.step if step is None else step, path)
        self._run.hooks.fire("after_checkpoint", path)

    def add_files(self, folder: Path) -> None:
        with self._state.random.forked(), self._state.apart_from_training():
            self._run.hooks.fire("before_checkpoint", folder)

    def _collect(self, earlier: Contents | None) -> Contents:
        state = self._state
        state.weights.left_out.refresh()
        state.weights.compare_ranks()
        if earlier is None:
            return self._run.registry.collect()
        return self._run.registry.collect(earlier.own.keys() & {TRAIN, VAL}).overlaid(earlier)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """If the evaluation is cut short, save the moment before it, which then owes it."""
        state, run, earlier = self._state, self._run, None
        progress, before = state.progress, state.progress.evaluated_step
        reason = None if state.requests.is_paused else state.requests.stop_reason
        progress.owed = owed = "" if reason in (None, STOP_REASON) else str(reason)
        if self.saver and self.has_unsaved_work():
            takers = {hook.name for stage in VAL_STAGES for hook in run.hooks.takers(stage)}
            parts = run.registry.collect([*_OF_THE_MODEL, TRAIN, "random"], hooks=takers)
            earlier = fixed(parts, state.engine.tensors)
        progress.owed, progress.evaluated_step = None, progress.step
        try:
            yield
        except BaseException as error:
            is_agreed = state.requests.signal and type(error) is type(
                exception_for(state.requests.signal)
            )
            if earlier and (is_agreed or state.engine.ranks.world_size == 1):
                self._save_at_last(earlier, error)
            progress.owed, progress.evaluated_step = owed, before
            raise

    def save_before_the_read(self, marks: Marks, error: BaseException) -> None:
        is_saved = self._saved_at is not None and self._saved_at[0] == self._state.progress.step
        if self._state.progress.step and not is_saved and (position := marks.before_the_read()):
            self._save_at_last(Contents({}, {TRAIN: position}), error)

    def _save_at_last(self, earlier: Contents, error: BaseException) -> None:
        if not (isinstance(error, NonFiniteError) or self.signals.is_impatient()):
            try:
                self.save(earlier)
                self.wait()
            except Exception as also:
                error.add_note(f"Step {self._state.progress.step} could not be saved: {also}")

    def state_for_host(self) -> Contents:
        state = self._state
        theirs = [*_OF_THE_MODEL, "settings", *["random"] * self._host.seeding]
        contents = self._run.registry.collect(without=theirs)
        skipped = {name: step.skipped() for name, step in state.optimizers.steps.items()}
        contents.shared.update({"skipped": skipped, "world size": state.engine.ranks.world_size})
        return contents

    def wait(self) -> None:
        if self.saver:
            self.saver.wait()

    def _finish_writing(self, error: BaseException) -> None:
        if self.saver and not self.signals.is_impatient():
            try:
                self.saver.wait_alone()
            except Exception as also:
                error.add_note(f"The checkpoint that was being written failed too: {also}")

    def roll_back(self, before_step: int) -> None:
        requests = self._state.requests
        with suppress(NonFiniteError):  # the trouble may have reached the pending save
            self.wait()
        checkpoint = self._folder.newest_before(before_step)
        requests.drop()
        requests.rolled_back_from = self._state.progress.step
        self._start.restore(checkpoint)
        self._folder.note_start(checkpoint, self._state.progress.step)
        self._saved_at, requests.rolled_back_from = self._state.progress.place(), None
