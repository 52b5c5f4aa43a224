"""Whether a call of `fit` may go on with a saved run. It is settled before anything changes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookcore._checkpoint.choice import Choice
from hookcore._checkpoint.contents import check_backend, own_share, peek, read_contents
from hookcore._checkpoint.manifest import run_id
from hookcore._contracts.contents import LEFT_OUT, UNNAMED, WEIGHTS
from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._run.portable import parts_in
from hookcore._run.run import Run
from hookcore._state.data import TRAIN
from hookcore._state.experiment import Differences, before_format_3
from hookcore._state.identity import IDENTITY

_log = logging.getLogger("hookcore")

_SHARED = (IDENTITY, "progress", "settings", "rates", "max val batches", "reshaped")
_TOTALS = "max_epochs and max_iters are totals over all calls of fit"
_WAYS_ON = 'resume="restart" to move it aside and start at step 0, or choose another work_dir'


class Admission:
    def __init__(self, run: Run) -> None:
        self._run, self._state = run, run.state
        self.is_strict = self.is_from_memory = self.keeps_weights = self.has_new_course = False
        self._notes: list[str] = []
        self._new_options: list[str] = []
        self._where: object = None

    def take_notes(self) -> list[str]:
        """What differs and has been accepted."""
        notes, self._notes = self._notes, []
        return notes

    def decide(self, resume: object, choice: Choice, *, is_saved: bool) -> None:
        """Raise, or make the run's identity that of this call."""
        state, identity, progress = self._state, self._state.identity, self._state.progress
        is_given = isinstance(resume, Mapping)
        is_new = is_given or resume in (False, "restart") or choice.checkpoint is not None
        self.is_from_memory = not is_new and progress.step > 0
        if state.phase.is_trial:
            return
        self.is_strict = not is_given and resume in ("auto", "restart", False)
        own = identity.state_dict()
        identity.state((progress.max_epochs, progress.max_iters), is_saved=is_saved)
        if isinstance(resume, Mapping):
            self._admit_hosts(resume)
        elif choice.checkpoint is not None:
            self._admit(choice.checkpoint, resume, continues=bool(choice.newest))
        elif self.is_from_memory:
            self._admit_own(own)
        else:
            identity.begin_new_run()

    def _admit(self, checkpoint: Path, resume: object, *, continues: bool) -> None:
        state, identity, ranks = self._state, self._state.identity, self._state.engine.ranks
        manifest, self._where = check_backend(checkpoint, state.engine), checkpoint
        stem, world_size = own_share(manifest, state.engine)
        parts = peek(checkpoint, "state", _SHARED)
        if is_within := parts["progress"]["in_epoch"] or IDENTITY not in parts:
            parts |= peek(checkpoint, stem, (TRAIN, "val checksums"))
        saved = _identity_in(parts, manifest)
        is_finished = self._is_at_limit(parts["progress"])
        follows_earlier_call = identity.was_earlier_call
        identity.was_earlier_call = is_finished and identity.is_earlier_call(saved)
        found = identity.differences(saved, parts, world_size)
        if identity.was_earlier_call:  # the script's later call has made the changes
            found = Differences([], {}, [])
        self._notes = found.listed()
        feed = state.data.feed
        if is_within and feed and parts.get(TRAIN) and not (is_finished or found.of_training):
            self._notes += filter(None, [feed.obstacle(parts[TRAIN], world_size)])
        if self._notes and self.is_strict:
            self._refuse_another_model(checkpoint, parts)
            limits = f" No update is left either: {_TOTALS}." * is_finished
            raise CheckpointError(
                f"{checkpoint} does not fit this experiment: {'; '.join(self._notes)}. Pass "
                f'resume="latest" to resume from it anyway, or {_WAYS_ON}.{limits}'
            )
        self._new_options = found.of_options
        if is_finished:
            self.refuse_unused_options()
        # In a script that is started again, an edit between two calls may have been made already.
        is_edited = any(ranks.all_gather(state.weights.has_changed_since_mark()))
        self.keeps_weights = is_edited and resume == "auto" and not follows_earlier_call
        self.has_new_course = bool(self._notes or self._new_options or self.keeps_weights)
        self._accept(run_id(manifest) if continues else None, saved, found)

    def _admit_hosts(self, given: Mapping[str, Any]) -> None:
        """The host has been told to resume from there, so nothing is refused."""
        engine, identity = self._state.engine, self._state.identity
        parts = parts_in(given, engine.tensors, engine.data_ranks.world_size, only=(IDENTITY,))
        saved = _identity_in(parts, {})
        found = identity.differences(saved, {}, parts["world size"])._replace(of_options=[])
        self._notes = found.listed()
        self._accept(saved.get("run") or UNNAMED, saved, found)

    def _admit_own(self, own: Mapping[str, Any]) -> None:
        """Without a checkpoint there is no other experiment's work to mix up or to lose."""
        state, identity = self._state, self._state.identity
        found = identity.differences(own, {}, state.engine.data_ranks.world_size)
        is_finished = self._is_at_limit(state.progress.state_dict())
        other_training, other_sets = state.data.exchanged(
            of_training=is_finished or state.progress.in_epoch
        )
        if is_finished and (other_training or found.of_options):
            raise ConfigError(
                f"fit would make no update with this {'data' if other_training else 'optimizer'}, "
                f"since the trainer is at step {state.progress.step}, and {_TOTALS}. Raise the "
                'limit, or pass resume="restart" to count from step 0.'
            )
        self._notes = ["the training data is other data"] * other_training
        self._accept(own["run"], own, Differences([], dict.fromkeys(other_sets, ""), []))

    def _accept(self, run: str | None, saved: Mapping[str, Any], found: Differences) -> None:
        self._notes += self._state.identity.go_on(run, saved, found)

    def _is_at_limit(self, saved: Mapping[str, Any]) -> bool:
        progress = self._state.progress
        pairs = (progress.max_iters, saved["step"]), (progress.max_epochs, saved["finished_epochs"])
        return any(limit is not None and count >= limit for limit, count in pairs)

    def _refuse_another_model(self, checkpoint: Path, parts: Mapping[str, Any]) -> None:
        """No `resume` could go on from weights of other shapes, so those are named instead."""
        if not parts.get("reshaped", {}).get("names"):
            saved = read_contents(checkpoint, self._state.engine)[0].shared
            self._state.weights.expect(saved.get(LEFT_OUT, ()), ())
            self._run.registry.verify({WEIGHTS: saved[WEIGHTS]}, checkpoint)

    def refuse_unused_options(self) -> None:
        """For a run that has no update left."""
        if self._new_options:
            raise CheckpointError(
                f"{self._where} is of a finished run with another optimizer: "
                f"{'; '.join(self._new_options)}. No update is left in which that could count, "
                f"and {_TOTALS}. Raise the limit, or pass {_WAYS_ON}."
            )

    def tell_of_options(self) -> None:
        if self._new_options and self._state.engine.ranks.rank == 0:
            _log.info("The script's new settings count: %s.", "; ".join(self._new_options))


def _identity_in(parts: Mapping[str, Any], manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    if IDENTITY in parts:
        return parts[IDENTITY]  # type: ignore[no-any-return]
    limit = {name: parts[name] for name in ("max val batches",) if name in parts}
    return {"experiment": before_format_3(manifest, parts), **limit}
