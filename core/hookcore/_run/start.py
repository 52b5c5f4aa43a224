"""Where a call of `fit` starts: at step 0, where the last one ended, or from what was saved."""

import copy
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hookcore._checkpoint.contents import read_contents
from hookcore._checkpoint.manifest import read_manifest
from hookcore._contracts.config import changes
from hookcore._contracts.errors import CheckpointError, NonFiniteError, abridge, warn
from hookcore._run.run import Run

_log = logging.getLogger("hookcore")


class Start:
    def __init__(self, run: Run, *, seeds: bool) -> None:
        self._run, self._state, self._seeds = run, run.state, seeds
        self._differences: list[str] = []
        self.is_unchecked = False
        """Whether a new trainer has taken up a run, with nothing to show that it is the same."""

    def prepare(self, resume: object, checkpoint: Path | None) -> Callable[[], None]:
        """Make the state ready for `before_run`, and return what must follow that stage."""
        state = self._state
        if checkpoint is not None:
            self._compare_with(checkpoint, is_strict=resume in ("auto", True))
        state.requests.reset()
        state.metrics.excuse_all(state.optimizers.options.skip_nonfinite)
        is_given = isinstance(resume, Mapping)
        is_fresh = is_given or resume in (False, "restart")
        if checkpoint is None and not is_fresh and state.progress.step:
            hooks = {name: it.save() for name, it in self._run.hooks.parts().items()}
            return partial(self._go_on, copy.deepcopy(hooks))
        state.progress.reset()
        state.metrics.reset()
        state.optimizers.reset()
        if self._seeds:
            state.seed_random_state()
        if isinstance(resume, Mapping):
            return partial(self._restore_from_host, resume)
        return partial(self.restore, checkpoint) if checkpoint else lambda: None

    def _compare_with(self, checkpoint: Path, *, is_strict: bool) -> None:
        state = self._state
        before = read_manifest(checkpoint).get("config")
        is_known = before is not None and state.config is not None
        changed = abridge(changes(before or {}, state.config or {}), 10) if is_known else ""
        if changed and is_strict:
            raise CheckpointError(
                f'{checkpoint} is of a run with another config: {changed}. Pass resume="latest" '
                'to go on from it with the new config, or resume="restart" to move it aside and '
                "start at step 0; or choose another work_dir."
            )
        if changed:
            self._differences.append(f"in the config, {changed}")
        is_edited = not state.phase.is_trial and state.weights.has_changed_since_mark()
        if any(state.engine.ranks.all_gather(is_edited)):
            self._differences.append(
                "the weights have been changed since the last fit, and are now replaced by the "
                'checkpoint\'s (resume="restart" trains the changed ones, from step 0)'
            )
        self.is_unchecked = not (is_known or state.progress.step or state.data.has_checksum())

    def _go_on(self, hook_states: dict[str, Any]) -> None:
        """From this trainer's earlier call, without a file."""
        progress, data = self._state.progress, self._state.data
        world_size = self._state.engine.ranks.world_size
        progress.start_clock(progress.clock.elapsed)
        with suppress(NonFiniteError):  # it was raised by the call in which it happened
            self._state.metrics.read()
        for name, hook in self._run.hooks.parts().items():
            hook.load(hook_states[name])
        if differences := data.differences(world_size):
            if progress.in_epoch:
                warn(f"Going on in the middle of an epoch, but {'; '.join(differences)}.")
            else:
                data.positions = {}
        self._tell_hooks()
        data.go_back(progress.epoch, world_size)

    def restore(self, checkpoint: Path) -> None:
        contents, world_size = read_contents(checkpoint, self._state.engine)
        self._load(contents.merged(), world_size, checkpoint)

    def _restore_from_host(self, saved: Mapping[str, Any]) -> None:
        for name, step in self._state.optimizers.steps.items():
            step.set_skipped(saved["skipped"][name])
        self._load(dict(saved), saved["world size"], "the host's checkpoint")

    def _load(self, parts: dict[str, Any], world_size: int, where: object) -> None:
        """Put all back, and give one warning with all that is not as it was."""
        state, ranks = self._state, self._state.engine.ranks
        if ranks.rank >= world_size or not self._seeds:
            parts.pop("random", None)
        differences, self._differences = self._differences, []
        if silent := self._run.hooks.silent:
            parts["hooks"] = {k: it for k, it in parts["hooks"].items() if k not in silent}
        late = state.hold_back(parts)
        differences += self._run.registry.restore(parts, where)
        differences[:0] = state.data.differences(world_size)
        _warn_of(differences, where)
        self.is_unchecked &= not differences
        if ranks.rank == 0 and not state.phase.is_trial:
            _log.info("Resumed at step %d from %s", state.progress.step, where)
        self._tell_hooks()
        _warn_of(self._run.registry.restore(late, where), where)
        # After the hooks, which give samplers their epoch.
        state.data.go_back(state.progress.epoch, world_size)

    def _tell_hooks(self) -> None:
        progress, requests = self._state.progress, self._state.requests
        progress.resume_step = progress.step
        # What before_run has asked for was meant for step 0.
        requests.evaluation = requests.checkpoint = progress.owed is not None
        requests.stop_reason = requests.stop_reason or progress.owed or None
        progress.owed = None
        with self._state.random.forked():  # the unbroken run makes no draws here
            self._run.hooks.fire("after_resume")


def _warn_of(differences: list[str], where: object) -> None:
    if differences:
        warn(
            f"The run resumed from {where} will differ from an unbroken one: "
            f"{'; '.join(differences)}."
        )
