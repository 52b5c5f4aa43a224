"""What surrounds training: its folder and signals, where it starts, and how it is saved."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from hookcore._checkpoint.contents import read_contents
from hookcore._checkpoint.run_folder import Resume, RunFolder
from hookcore._checkpoint.saver import Saver
from hookcore._contracts.contents import WEIGHTS
from hookcore._contracts.errors import NonFiniteError, warn
from hookcore._run.run import Run
from hookcore._run.signals import Signals

_log = logging.getLogger("hookcore")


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
        self._committed = partial(run.hooks.fire, "after_checkpoint")
        self.saver = folder.store and Saver(
            engine, folder.store, folder.mirror, wake, self._committed
        )
        self.signals = Signals(wake)
        self._saved_at: tuple[Any, ...] | None = None

    @contextmanager
    def open(self, resume: Resume | Mapping[str, Any]) -> Iterator[None]:
        """Everything from `before_run` to `teardown`, around the loop itself."""
        state, signals = self._state, self.signals
        with ExitStack() as cleanup:
            checkpoint = self._folder.open(isinstance(resume, Mapping) or resume, cleanup)
            if not self._host.signals:
                cleanup.enter_context(signals.deferred())
            cleanup.enter_context(state.engine.weights.training())
            for rates in state.optimizers.rates.values():
                cleanup.enter_context(rates.active())
            cleanup.callback(state.engine.writer.release)
            cleanup.callback(state.data.close)
            start = self._prepare(resume, checkpoint)
            with self._run.call("fit"), self._folder.mirroring(signals.wake, signals.is_impatient):
                start()
                try:
                    yield
                    state.metrics.read()
                except BaseException as error:
                    self._finish_writing(error)
                    raise
                self.wait()

    # Saving

    def has_unsaved_work(self) -> bool:
        return self._saved_at != self._state.progress.place() and self._state.progress.step > 0

    def save(self) -> None:
        state, progress = self._state, self._state.progress
        self.wait()
        state.requests.checkpoint = False
        if self._host.save is not None:
            if path := self._host.save(self.state_for_host()):
                self._committed(Path(path))
        elif self.saver:
            facts = {
                "backend": state.engine.name,
                "step": progress.step,
                "epoch": progress.epoch,
                "world_size": state.engine.ranks.world_size,
                "score": progress.score_of_this_step(),
            }
            self.saver.save(self._run.registry.collect(), facts, state.checkpoint_policy)
        self._saved_at = progress.place()

    def state_for_host(self) -> dict[str, Any]:
        state = self._state
        theirs = [WEIGHTS, "model", "optimizers", *["random"] * self._host.seeding]
        return {
            **self._run.registry.collect(without=theirs).merged(),
            "skipped": {name: step.skipped() for name, step in state.optimizers.steps.items()},
            "world size": state.engine.ranks.world_size,
        }

    def wait(self) -> None:
        if self.saver:
            self.saver.wait()

    def _finish_writing(self, error: BaseException) -> None:
        if self.saver and not self.signals.is_impatient():
            try:
                self.saver.wait_alone()
            except Exception as also:
                error.add_note(f"The checkpoint that was being written failed too: {also}")

    # Starting, and starting again

    def _prepare(self, resume: object, checkpoint: Path | None) -> Callable[[], None]:
        """Make the state ready for `before_run`, and return what must follow that stage."""
        state = self._state
        state.requests.reset()
        state.metrics.excuse_all(state.optimizers.options.skip_nonfinite)
        is_given = isinstance(resume, Mapping)
        if checkpoint is None and resume is not False and not is_given and state.progress.step:
            hooks = {name: it.save() for name, it in self._run.hooks.parts().items()}
            return partial(self._go_on, copy.deepcopy(hooks))
        state.progress.reset()
        state.metrics.reset()
        state.optimizers.reset()
        if not self._host.seeding:
            state.seed_random_state()
        if isinstance(resume, Mapping):
            return partial(self._restore_from_host, resume)
        return partial(self._restore, checkpoint) if checkpoint else lambda: None

    def _go_on(self, hook_states: dict[str, Any]) -> None:
        """From this trainer's earlier call, without a file."""
        progress, data = self._state.progress, self._state.data
        progress.start_clock(progress.clock.elapsed)
        with suppress(NonFiniteError):  # it was raised by the call in which it happened
            self._state.metrics.read()
        for name, hook in self._run.hooks.parts().items():
            hook.load(hook_states[name])
        if differences := data.differences():
            if progress.in_epoch:
                warn(f"Going on in the middle of an epoch, but {'; '.join(differences)}.")
            else:
                data.positions = {}
        self._resume(same_ranks=True)

    def _restore(self, checkpoint: Path) -> None:
        contents, world_size = read_contents(checkpoint, self._state.engine)
        self._load(contents.merged(), world_size, checkpoint)
        is_own = self._folder.store and checkpoint.parent == self._folder.store.root
        self._saved_at = self._state.progress.place() if is_own else None

    def _restore_from_host(self, saved: Mapping[str, Any]) -> None:
        for name, step in self._state.optimizers.steps.items():
            step.set_skipped(saved["skipped"][name])
        self._load(dict(saved), saved["world size"], "the host's checkpoint")
        self._saved_at = self._state.progress.place()

    def _load(self, parts: dict[str, Any], world_size: int, where: object) -> None:
        """Put all back, and give one warning with all that is not as it was."""
        state, ranks = self._state, self._state.engine.ranks
        if ranks.rank >= world_size or self._host.seeding:
            parts.pop("random", None)
        differences = self._run.registry.restore(parts, where)
        if world_size == ranks.world_size:
            differences[:0] = state.data.differences()
        else:
            differences[:0] = [
                f"the world size was {world_size} and is {ranks.world_size}, so the order of the "
                "data and the random draws change"
            ]
        if differences:
            warn(
                f"The run resumed from {where} will differ from an unbroken one: "
                f"{'; '.join(differences)}."
            )
        if ranks.rank == 0:
            _log.info("Resumed at step %d from %s", state.progress.step, where)
        self._resume(same_ranks=world_size == ranks.world_size)

    def _resume(self, *, same_ranks: bool) -> None:
        state = self._state
        state.progress.resume_step = state.progress.step
        # What before_run has asked for was meant for step 0.
        state.requests.evaluation = state.requests.checkpoint = False
        with state.random.forked():  # the unbroken run makes no draws here
            self._run.hooks.fire("after_resume")
        # After the hooks, which give samplers their epoch.
        state.data.go_back(state.progress.epoch, same_ranks=same_ranks)

    def roll_back(self, before_step: int) -> None:
        requests = self._state.requests
        with suppress(NonFiniteError):  # the trouble may have reached the pending save
            self.wait()
        checkpoint = self._folder.newest_before(before_step)
        requests.drop()
        requests.rolled_back_from = self._state.progress.step
        self._restore(checkpoint)
        requests.rolled_back_from = None
