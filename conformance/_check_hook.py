"""One line in a user's tests that proves a hook resumes."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookcore import ArrayLoader, BaseTrainer, ConfigError, Hook
from hookcore.conformance._expect import expect, first_difference
from hookcore.conformance._fixtures import Crash, at_step, crash, mlp_trainer, samples
from hookcore.conformance._kit import Kit, kit_names, load_kit
from hookcore.conformance._replay import KeepEveryBoundary
from hookcore.conformance._scenario import quiet_logs
from hookcore.conformance._witness import Moment, Witness

Setup = Callable[[list[Hook], Path], tuple[BaseTrainer, Any, Any]]

_EPOCHS = 3


def check_hook(
    make_hook: Callable[[], Hook],
    backend: str | Kit | None = None,
    *,
    ignore: Collection[str] = (),
    setup: Setup | None = None,
) -> None:
    """Raise `AssertionError` unless the hook resumes exactly and cleans up after an error.

    It goes through `fit`, `evaluate`, `predict`, an error, and a resume from every boundary of
    three epochs of three iterations. The metrics are "loss" and "acc". Attributes that differ
    between two uninterrupted runs, such as timers and paths, are not compared.

    Args:
        make_hook: Returns a new hook each time; a class will do.
        backend: A backend's or a host's name, such as "jax" or "keras". By default the first
            that is installed.
        ignore: Names of attributes that may differ after a resume.
        setup: For a hook that needs your own model: `setup(hooks, work_dir)` returns a new,
            seeded trainer with both, and small training and validation data.
    """
    if isinstance(make_hook, Hook) or not callable(make_hook):
        raise ConfigError("check_hook needs a new hook for each run: pass lambda: YourHook(...).")
    with tempfile.TemporaryDirectory() as folder, quiet_logs():
        check = _Check(make_hook, setup or _default_setup(_kit(backend)), Path(folder), set(ignore))
        check.resumes()
        check.survives_an_error()


def _kit(backend: str | Kit | None) -> Kit:
    if backend is not None:
        return load_kit(backend) if isinstance(backend, str) else backend
    for name in kit_names():
        try:
            return load_kit(name)
        except ModuleNotFoundError:
            continue
    raise ConfigError("check_hook needs a backend. Install the extra torch, paddle or jax.")


def _default_setup(kit: Kit) -> Setup:
    def loss_fn(model: Any, batch: Any) -> Any:
        squares = (model(batch[0]) - batch[1]) ** 2
        return {"loss": squares.mean(), "acc": (1 / (1 + squares)).mean()}

    def setup(hooks: list[Hook], work_dir: Path) -> tuple[BaseTrainer, Any, Any]:
        trainer = mlp_trainer(kit, *hooks, loss_fn=loss_fn, dropout=0.2, work_dir=work_dir)
        return trainer, ArrayLoader(samples(12), 4, shuffle=True), ArrayLoader(samples(8, 2), 4)

    return setup


@dataclass
class _Check:
    make_hook: Callable[[], Hook]
    setup: Setup
    folder: Path
    ignored: set[str]

    def _run(self, work_dir: Path, *more: Hook, also_passes: bool = False) -> Witness:
        hook = self.make_hook()
        witness, self._name = Witness(hook), getattr(hook, "name", type(hook).__name__)
        hooks = [hook, witness.opener, witness, *more]
        trainer, train_data, val_data = self.setup(hooks, work_dir)
        trainer.fit(train_data, val_data, max_epochs=_EPOCHS)
        if also_passes:
            trainer.evaluate(val_data, name="test")
            trainer.predict(val_data, lambda model, batch: batch)
        return witness

    def resumes(self) -> None:
        boundaries = KeepEveryBoundary(self.folder / "boundaries")
        first = self._run(self.folder / "first", boundaries)
        second = self._run(self.folder / "second", also_passes=True)
        self.ignored |= first.exempt
        self._ignore_what_never_repeats(first.moments, second.moments)
        for copy, behind in zip(boundaries.copies, first.saved_after, strict=True):
            resumed = self._run(copy)
            at_save = first.moments[behind - 1] if behind else None
            if at_save and at_save.effects["the decision to stop"]:
                continue  # whether a run that it stopped stays stopped is the hook's own choice
            for found, wanted in zip(resumed.moments, first.moments[behind:], strict=False):
                if faults := self._faults(found, wanted, resumed.moments):
                    advice = self._advice(resumed.at_resume, at_save.attributes) if at_save else ""
                    raise AssertionError(
                        f"{self._name} does not resume from the checkpoint at {copy.name}. The "
                        f"runs first part at step {wanted.step}, in {wanted.stage}: "
                        f"{faults[0]}.{advice}"
                    )

    def _ignore_what_never_repeats(self, first: list[Moment], second: list[Moment]) -> None:
        for one, other in zip(first, second, strict=False):
            self.ignored.update(_differing(one.attributes, other.attributes))
            for effect in ("the weights", "the learning rate"):
                expect(
                    first_difference(one.effects[effect], other.effects[effect]) is None,
                    f"{self._name} is not deterministic: in two uninterrupted runs, {effect} "
                    f"differed at step {one.step}. Seed its generator, or draw from the global "
                    "ones.",
                )
            self.ignored.update(_differing(*(it.effects["the metrics"] for it in (one, other))))

    def _faults(self, found: Moment, wanted: Moment, run: list[Moment]) -> list[str]:
        if (found.stage, found.step) != (wanted.stage, wanted.step):
            return [f"the resumed run is at step {found.step}, in {found.stage}"]
        # A stale value does no harm until it is used. At the end the user may read any public
        # one, provided that the run has had a whole epoch in which to set scratch values anew.
        is_end = found is run[-1] and run[0].stage == "before_train_epoch"
        faults = [
            first_difference(found.attributes.get(name), wanted.attributes[name], f"self.{name}")
            for name in _differing(found.attributes, wanted.attributes)
            if name in wanted.attributes
            and name not in self.ignored
            and (name in found.used | wanted.used or (is_end and not name.startswith("_")))
        ]
        for effect, value in wanted.effects.items():
            own = found.effects[effect]
            if effect == "the metrics":
                own, value = ({k: it[k] for k in it.keys() - self.ignored} for it in (own, value))
            faults.append(first_difference(own, value, effect))
        return [fault for fault in faults if fault]

    def _advice(self, at_resume: dict[str, Any], at_save: dict[str, Any]) -> str:
        names = [name for name in _differing(at_resume, at_save) if name not in self.ignored]
        if not names:
            return ""
        listed = ", ".join(f"self.{name}" for name in names)
        return f" Not restored: {listed}. Save it in state_dict and set it in load_state_dict."

    def survives_an_error(self) -> None:
        try:
            self._run(self.folder / "error", at_step(2, crash))
        except Crash as error:
            failures = [note for note in error.__notes__ if note.startswith("Clean-up")]
            expect(not failures, f"{self._name} fails after an error in the run. {failures}")


def _differing(one: dict[str, Any], other: dict[str, Any]) -> Iterator[str]:
    for name in sorted(one.keys() | other.keys()):
        if first_difference(one.get(name, ...), other.get(name, ...)):
            yield name
