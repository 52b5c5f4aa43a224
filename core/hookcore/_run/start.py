"""Where a call of `fit` starts: at step 0, where the last one ended, or from what was saved."""

import copy
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hookcore._checkpoint.contents import read_contents
from hookcore._contracts.contents import LEFT_OUT, OWN_WEIGHTS, WEIGHTS
from hookcore._contracts.errors import CheckpointError, NonFiniteError, warn
from hookcore._run.admission import Admission
from hookcore._run.portable import parts_in
from hookcore._run.run import Run
from hookcore._state.own_generators import OWN_GENERATORS

_log = logging.getLogger("hookcore")


class Start:
    def __init__(self, run: Run, admission: Admission, *, seeds: bool) -> None:
        self._run, self._state, self._admission, self._seeds = run, run.state, admission, seeds

    def prepare(self, resume: object, checkpoint: Path | None) -> Callable[[], None]:
        """Make the state ready for `before_run`, and return what must follow that stage."""
        state = self._state
        state.requests.reset()
        state.metrics.excuse_all(state.optimizers.options.skip_nonfinite)
        if self._admission.is_from_memory:
            hooks = {name: it.save() for name, it in self._run.hooks.parts().items()}
            return partial(self._go_on, copy.deepcopy(hooks))
        state.progress.reset()
        state.metrics.reset()
        state.optimizers.reset()
        if self._seeds:
            state.seed_random_state()
        if isinstance(resume, Mapping):
            return partial(self._restore_from_host, resume)
        if checkpoint is None:
            return lambda: None
        return partial(self.restore, checkpoint, keeps_weights=self._admission.keeps_weights)

    def _go_on(self, hook_states: dict[str, Any]) -> None:
        """From this trainer's earlier call, without a file."""
        progress, data = self._state.progress, self._state.data
        world_size = self._state.engine.data_ranks.world_size
        progress.start_clock(progress.clock.elapsed)
        with suppress(NonFiniteError):  # it was raised by the call in which it happened
            self._state.metrics.read()
        for name, hook in self._run.hooks.parts().items():
            hook.load(hook_states[name])
        of_the_ranks = self._state.engine.data_ranks.all_gather(data.differences(world_size))
        differences = self._admission.take_notes() + next(filter(None, of_the_ranks), [])
        if differences and progress.in_epoch:
            warn(f"Going on in the middle of an epoch, but {'; '.join(differences)}.")
        elif differences:
            data.positions = {}
        self._tell_hooks()
        self._go_back(world_size, "the last call of fit")

    def restore(self, checkpoint: Path, *, keeps_weights: bool = False) -> None:
        contents, world_size = read_contents(checkpoint, self._state.engine)
        parts = contents.merged()
        for name in (WEIGHTS, OWN_WEIGHTS, LEFT_OUT, "reshaped") if keeps_weights else ():
            parts.pop(name, None)
        self._load(parts, world_size, checkpoint)

    def _restore_from_host(self, saved: Mapping[str, Any]) -> None:
        engine = self._state.engine
        parts = parts_in(saved, engine.tensors, engine.data_ranks.world_size)
        for name, step in self._state.optimizers.steps.items():
            step.set_skipped(parts["skipped"].get(name, 0))
        self._load(parts, parts["world size"], "the host's checkpoint")

    def _load(self, parts: dict[str, Any], world_size: int, where: object) -> None:
        """Put all back, and give one warning with all that is not as it was."""
        state, ranks = self._state, self._state.engine.data_ranks
        if ranks.rank >= world_size or not self._seeds:
            parts.pop("random", None)
        if ranks.world_size != world_size or not self._seeds:
            parts.pop(OWN_GENERATORS, None)
        if silent := self._run.hooks.silent:
            parts["hooks"] = {k: it for k, it in parts["hooks"].items() if k not in silent}
        late = state.hold_back(parts)
        differences = self._admission.take_notes() + self._run.registry.restore(parts, where)
        _warn_of(state.data.differences(world_size) + differences, where)
        if state.engine.ranks.rank == 0 and not state.phase.is_trial:
            _log.info("Resumed at step %d from %s", state.progress.step, where)
        self._tell_hooks()
        _warn_of(self._run.registry.restore(late, where), where)
        # After the hooks, which give samplers their epoch.
        self._go_back(world_size, where)

    def _go_back(self, world_size: int, where: object) -> None:
        if fault := self._state.data.go_back(self._state.progress.epoch, world_size):
            if self._admission.is_strict:
                raise CheckpointError(
                    f'The run cannot resume from {where}: {fault}; or pass resume="latest" to '
                    "accept that."
                )
            _warn_of([fault], where)

    def _tell_hooks(self) -> None:
        progress, requests = self._state.progress, self._state.requests
        progress.resume_step, progress.has_new_course = (
            progress.step,
            self._admission.has_new_course,
        )
        # What before_run has asked for was meant for step 0.
        requests.evaluation = requests.checkpoint = progress.owed is not None
        requests.is_planned = False
        if progress.owed:
            requests.stop(progress.owed)
        progress.owed = None
        with self._state.random.forked():  # the unbroken run makes no draws here
            self._run.hooks.fire("after_resume")


def _warn_of(differences: list[str], where: object) -> None:
    if differences:
        warn(
            f"The run resumed from {where} will differ from an uninterrupted one: "
            f"{'; '.join(differences)}."
        )
