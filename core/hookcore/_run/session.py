"""What surrounds training: its folder and signals, and how it is saved."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from hookcore._checkpoint.choice import Resume
from hookcore._checkpoint.contents import check_storable
from hookcore._checkpoint.retention import Retention
from hookcore._checkpoint.run_folder import RunFolder
from hookcore._checkpoint.saver import Saver
from hookcore._checkpoint.store import step_of
from hookcore._contracts.contents import (
    EVALUATION_WEIGHTS,
    LEFT_OUT,
    OWN_WEIGHTS,
    WEIGHTS,
    Contents,
)
from hookcore._contracts.errors import CheckpointError, ConfigError, NonFiniteError
from hookcore._contracts.host import Concern
from hookcore._data.marks import Marks
from hookcore._hook.base import VAL_STAGES
from hookcore._run.admission import Admission
from hookcore._run.control import STOP_REASON, Control
from hookcore._run.run import Run
from hookcore._run.signals import Signals, exception_for
from hookcore._run.start import Start
from hookcore._state.data import TRAIN, VAL
from hookcore._state.identity import IDENTITY
from hookcore._state.registry import fixed

_log = logging.getLogger("hookcore")

_OF_THE_MODEL = (
    WEIGHTS,
    OWN_WEIGHTS,
    "model",
    "optimizers",
    LEFT_OUT,
    EVALUATION_WEIGHTS,
    "reshaped",
)
_OF_THE_USER = ("optimizers", "model", "hooks", "registered")


class Session:
    def __init__(
        self,
        run: Run,
        left_out: Collection[Concern] = (),
        save: Callable[[], Path | None] | None = None,
    ) -> None:
        """`left_out` is what someone else's loop keeps for itself. If that loop keeps the
        checkpoints, `save` asks it for one, and may return its path."""
        self._run, self._state, self._left_out, self._hosts_save = run, run.state, left_out, save
        engine, wake = run.state.engine, run.state.requests.wake
        policy = None if save else run.state.checkpoint_policy
        self._folder = folder = RunFolder(run.work_dir, engine.ranks, policy)
        self.control = Control(run.state, run.work_dir)
        self.saver = folder.store and Saver(
            engine, folder.store, folder.mirror, wake, self.committed
        )
        self.signals = Signals(run.state.requests, is_alone=engine.ranks.world_size == 1)
        self.is_hosted = save is not None
        self._admission = Admission(run)
        self._start = Start(run, self._admission, seeds=Concern.SEEDING not in left_out)
        self._saved_at: tuple[Any, ...] | None = None
        self._latest: object = "the host's checkpoint"
        self.was_save_requested = self._has_saved = self._has_ended = False
        self._save_began: float | None = None

    @contextmanager
    def open(self, resume: Resume | Mapping[str, Any], *, replays: bool = False) -> Iterator[None]:
        """Everything from `before_run` to `teardown`, around the loop itself.

        `replays` says that `trainer.replay` can repeat a step of this loop.
        """
        state, signals, folder = self._state, self.signals, self._folder
        state.progress.spent.begin_attempt()
        state.weights.notice_edits()
        with ExitStack() as cleanup:
            choice = folder.open("auto" if isinstance(resume, Mapping) else resume, cleanup)
            if Concern.SIGNALS not in self._left_out:
                cleanup.enter_context(signals.deferred())
            with folder.on_approval(choice):
                self._admission.decide(resume, choice, is_saved=bool(self.saver))
            run_id, self._lineage = state.identity.run_id or "", choice.lineage
            self._retention = Retention.of(run_id, state.checkpoint_policy, choice.newest)
            cleanup.callback(state.data.close)
            if self.saver:
                state.join_write = self.saver.join
                cleanup.callback(setattr, state, "join_write", bool)
            start = self._start.prepare(resume, choice.checkpoint)
            cleanup.push(self._mark_weights)
            cleanup.enter_context(state.training())
            cleanup.callback(state.engine.writer.release)
            with (
                self.control.starting(),
                self._run.call("fit"),
                self._mirroring(choice.seen_step),
                state.optimizers.training(),
            ):
                self._begin(start, choice.checkpoint, is_given=isinstance(resume, Mapping))
                cleanup.enter_context(self.control.listening(replays=replays))
                try:
                    yield
                    state.metrics.read()
                except BaseException as error:
                    self._finish_writing(error)
                    raise
                self.wait()
                self._comment()
                state.requests.is_too_late = True
            # Only now, so that every hook has had its after_run.
            self._has_ended = True
            if folder.mirror_fault:
                raise CheckpointError(folder.mirror_fault)
            if state.requests.too_late:
                raise ConfigError(
                    f"A hook has called {state.requests.too_late}() after the run's last "
                    "checkpoint, when nothing can serve it. To keep weights from after_run, call "
                    "trainer.save_weights(path)."
                )

    @contextmanager
    def _mirroring(self, seen_step: int) -> Iterator[None]:
        """The wait for the last upload is time spent on checkpoints."""
        state, is_impatient = self._state, self.signals.is_impatient
        with (
            ExitStack() as waiting,
            self._folder.mirroring(state.requests.wake, is_impatient, self._retention, seen_step),
        ):
            try:
                yield
            finally:
                waiting.enter_context(state.progress.spent.on("checkpoint"))

    def _begin(self, start: Callable[[], None], checkpoint: Path | None, *, is_given: bool) -> None:
        state = self._state
        leaves_out = bool(self.saver) and not state.checkpoint_policy.save_frozen
        state.weights.begin_run(leaves_out=leaves_out)
        state.layer_floats.begin_call()
        if self.saver:
            state.own_generators.find()
        start()
        if self.is_hosted and state.progress.resume_step is None:
            self._folder.set_earlier_results_aside()
        if state.requests.stop_reason and not state.requests.is_paused:
            self._admission.refuse_unused_options()
        self._admission.tell_of_options()
        if is_given or self._folder.holds(checkpoint):
            self._saved_at = state.progress.place()
        self._folder.note_start(checkpoint, state.progress.step)
        self._folder.note_config(state.config, is_new_run=state.progress.resume_step is None)
        self._try_saving()

    def _mark_weights(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """So that the next call can tell whether they have been edited."""
        if not self._state.phase.is_trial:
            self._state.weights.note_norms(has_failed=not self._has_ended)
        is_edit_unsaved = self._admission.keeps_weights and not self._has_saved
        if self.saver and not (is_edit_unsaved or self._state.phase.is_trial):
            self._state.weights.mark(has_failed=not self._has_ended)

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
            message = "fit has made no update. The run is finished at step %d: %s."
            _log.warning(message, progress.step, why)

    def make_requests(self) -> None:
        """Those that have come from outside, on rank 0."""
        self.control.make_requests()
        if self._folder.mirror and self._folder.mirror.conflict:
            self._state.requests.stop(self._folder.mirror.conflict, pause=True)

    # Saving

    def _try_saving(self) -> None:
        """State that cannot be stored is found now, and not after the first epoch."""
        if self.saver:
            with self._state.random.forked():
                check_storable(self._run.registry.attempt(_OF_THE_USER), self._state.engine)

    def has_unsaved_work(self) -> bool:
        return self._saved_at != self._state.progress.place() and self._state.progress.step > 0

    def save(self, earlier: Contents | None = None, *, is_last: bool = False) -> None:
        """`earlier` has parts that stand in for the present ones."""
        if self.saver:
            self._state.metrics.read()  # the device's queue is part of training
        with self._state.progress.spent.on("checkpoint"):
            self._save(earlier, is_last)

    def _save(self, earlier: Contents | None, is_last: bool) -> None:
        state, progress, requests = self._state, self._state.progress, self._state.requests
        self.wait()
        is_from_outside = requests.stop_reason == STOP_REASON or requests.is_paused
        self.was_save_requested = requests.checkpoint or is_from_outside
        self._note_plan(is_planned=is_last and not is_from_outside)
        requests.checkpoint = requests.is_planned = False
        self._save_began = perf_counter()
        if self._hosts_save is not None:
            if path := self._hosts_save():
                self.committed(Path(path))
            self.control.saved(progress.step, self._latest)
        elif self.saver:
            if is_last or not self._has_saved:
                state.identity.leave_out_changes()
            facts = {
                "run": state.identity.run_id,
                "backend": state.engine.name,
                "step": progress.step,
                "epoch": progress.epoch,
                "world_size": state.engine.ranks.world_size,
                "score": None if earlier else progress.score_of_this_step(),
                "config": state.config,
                "planned": progress.planned_step == progress.step,
                "keep": [self._retention.keep, self._retention.keep_best],
                **self._lineage,
            }
            if shared := state.engine.shared_samples:
                facts["data_ranks"] = shared.of_each
            self._folder.check_is_there()
            add_files = self.add_files if self._run.hooks.calls["before_checkpoint"] else None
            self.saver.save(partial(self._collect, earlier), facts, self._retention, add_files)
            if not state.checkpoint_policy.background:
                self.wait()
        self._saved_at, self._has_saved = progress.place(), True

    def _note_plan(self, *, is_planned: bool = False) -> None:
        if is_planned or self._state.requests.is_planned:
            self._state.progress.planned_step = self._state.progress.step

    def committed(self, path: Path | str) -> None:
        step, self._latest = step_of(os.path.basename(path)), path
        if self._save_began is not None:
            self._state.progress.clock.save_seconds = perf_counter() - self._save_began
        self.control.saved(self._state.progress.step if step is None else step, path)
        self._run.hooks.fire("after_checkpoint", path)

    def add_files(self, folder: Path) -> None:
        with self._state.random.forked(), self._state.apart_from_training():
            self._run.hooks.fire("before_checkpoint", folder)

    def _collect(self, earlier: Contents | None) -> Contents:
        state = self._state
        state.optimizers.skipped()  # brings a host's count to the optimizer's state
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
        self._note_plan()
        if self.saver and self.has_unsaved_work():
            takers = {hook.name for stage in VAL_STAGES for hook in run.hooks.takers(stage)}
            parts = run.registry.collect([*_OF_THE_MODEL, TRAIN, IDENTITY, "random"], hooks=takers)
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
        theirs = [*_OF_THE_MODEL, "settings", *["random"] * (Concern.SEEDING in self._left_out)]
        contents = self._run.registry.collect(without=theirs)
        skipped = {name: state.optimizers.skipped(name) for name in state.optimizers.steps}
        contents.shared.update(
            {"skipped": skipped, "world size": state.engine.data_ranks.world_size}
        )
        return contents

    def wait(self) -> None:
        if self.saver:
            with self._state.progress.spent.on("checkpoint"):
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
        checkpoint = self._folder.newest_before(before_step, is_rollback=True)
        requests.drop_for_rollback()
        requests.rolled_back_from = self._state.progress.step
        with (spent := self._state.progress.spent).on("lost"):
            self._start.restore(checkpoint)
        spent.go_back(spent.at_checkpoint, loses_steps=True)
        self._folder.note_start(checkpoint, self._state.progress.step)
        self._saved_at, requests.rolled_back_from = self._state.progress.place(), None
        self.control.repeat_requests()
