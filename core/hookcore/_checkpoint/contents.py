"""What goes into a checkpoint, and how it comes back.

There are three parts: `model` (the weights), `state` (what all ranks share) and one
`rank-N` for each rank.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hookcore._checkpoint.codec import Encoder, decode, read_plain, write_plain
from hookcore._checkpoint.manifest import Manifest, read_manifest
from hookcore._contracts.errors import CheckpointError, HookcoreError, NonFiniteError, abridge, warn
from hookcore._contracts.protocols import Engine, PendingWrite, Tensors, Writer
from hookcore._contracts.refusals import check_same_tensors

if TYPE_CHECKING:
    from hookcore._trainer import BaseTrainer

_OWNER = {"hooks": "the state of hook {}", "registered": "the state registered as {!r}"}


def _rank_stem(rank: int) -> str:
    return f"rank-{rank:05d}"


class Snapshot:
    """A run's state at one boundary, which training can no longer change."""

    def __init__(self, trainer: BaseTrainer, data: Any, folder: Path) -> None:
        engine = trainer._engine
        self._folder, self._step = folder, trainer.step
        self._plain: list[tuple[str, Any, dict[str, Any]]] = []
        self._tensors: list[PendingWrite] = []
        own = {"random": trainer._random.get(), "metrics": trainer.metrics._state(), **data}
        shared = {
            "progress": trainer._progress(),
            "model": engine.weights.extra_state(),
            "optimizers": {name: step.state_dict() for name, step in trainer._steps.items()},
            "rates": {name: rates.state() for name, rates in trainer._rates.items()},
        }
        for part, is_shared in ((shared, True), (own, False)):
            part["hooks"] = {
                name: trainer._dispatcher.call(hook, "state_dict")
                for name, hook in trainer._stateful_hooks().items()
                if hook.same_on_all_ranks == is_shared
            }
            part["registered"] = {
                name: thing.state_dict()
                for name, (thing, per_rank) in trainer._registered.items()
                if per_rank != is_shared
            }
        self._add(engine, "state", shared, shared=True)
        self._add(engine, _rank_stem(trainer.rank), own, shared=False)
        self._parameters: Collection[str] = engine.weights.parameter_names()
        self._model = engine.writer.snapshot(folder, "model", engine.weights.tensors(), shared=True)
        score = trainer._score
        is_scored = score and score["step"] == trainer.step and math.isfinite(score["value"])
        self.facts: Manifest = {
            "backend": engine.name,
            "step": trainer.step,
            "epoch": trainer.epoch,
            "world_size": trainer.world_size,
            "score": score if is_scored else None,
        }

    def _add(self, engine: Engine, stem: str, part: dict[str, Any], *, shared: bool) -> None:
        encoder = Encoder(engine.tensors)
        tree: dict[str, Any] = {
            section: {it: encoder.encode(state[it], _OWNER[section].format(it)) for it in state}
            if section in _OWNER
            else encoder.encode(state, section)
            for section, state in part.items()
        }
        tree["has tensors"] = bool(encoder.tensors)
        if encoder.tensors:
            tensors = engine.writer.snapshot(self._folder, stem, encoder.tensors, shared=shared)
            self._tensors.append(tensors)
        if engine.ranks.rank == 0 or not shared:
            self._plain.append((stem, tree, encoder.arrays))

    def write(self) -> None:
        for pending in (self._model, *self._tensors):
            pending.write()
        # The loss of the step that spoils the weights is still finite.
        spoilt = self._model.nonfinite(self._parameters)
        if spoilt is not None:
            raise NonFiniteError(
                f"The weights ({spoilt}) are not finite at step {self._step}, so they were not "
                "saved. BackwardHook(skip_nonfinite=True) skips updates with such gradients.",
                self._step,
            )
        for stem, tree, arrays in self._plain:
            write_plain(self._folder, stem, tree, arrays)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Checksums show that files are as they were listed, not that they make sense."""
    try:
        yield
    except (HookcoreError, MemoryError, ImportError):
        raise
    except Exception as error:  # each framework's reader has errors of its own
        raise CheckpointError(f"{folder} cannot be read: {error!r}") from error


def read_part(
    folder: Path, stem: str, writer: Writer, tensors: Tensors | None, only: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Read one part of a verified checkpoint. Without `tensors`, all stays on the host."""
    tree, arrays = read_plain(folder, stem)
    stored = writer.read(folder, stem) if tree.pop("has tensors") else {}

    def on_host(key: str, placement: Any) -> Any:
        return stored[key]

    def in_place(key: str, placement: Any) -> Any:
        return tensors.place(stored[key], placement) if tensors else stored[key]

    # Optimizers place their own state; doing it here too would hold it on the device twice.
    return {
        section: decode(node, arrays, on_host if section == "optimizers" else in_place)
        for section, node in tree.items()
        if not only or section in only
    }


def check_backend(folder: Path, engine: Engine) -> Manifest:
    manifest = read_manifest(folder)
    if manifest["backend"] != engine.name:
        raise CheckpointError(
            f"{folder} was written by the {manifest['backend']} backend, and this is the "
            f"{engine.name} backend. To carry weights over, use `hookcore export` and "
            "trainer.load_weights."
        )
    return manifest


class Saved:
    """A verified checkpoint that has been read and found to fit; nothing has changed yet."""

    def __init__(self, trainer: BaseTrainer, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        engine = trainer._engine
        self._world_size: int = check_backend(folder, engine)["world_size"]
        self.same_ranks = self._world_size == trainer.world_size
        self._had_rank = trainer.rank < self._world_size
        own_stem = _rank_stem(trainer.rank if self._had_rank else 0)
        with reading(folder):
            self._weights = engine.writer.read(folder, "model")
            self._shared = read_part(folder, "state", engine.writer, engine.tensors)
            self.own = read_part(folder, own_stem, engine.writer, engine.tensors)
        current = engine.weights.tensors()
        message = f"{folder} holds another model's weights"
        check_same_tensors(self._weights, current, CheckpointError, message)
        self._recast = [
            name for name, it in current.items() if it.dtype != self._weights[name].dtype
        ]
        optimizers = self._shared["optimizers"]
        with self._blaming_the_optimizer():
            if optimizers.keys() != trainer._steps.keys():
                raise CheckpointError(f"It has {list(optimizers)}, not {list(trainer._steps)}.")
            for name, step in trainer._steps.items():
                step.check_state(optimizers[name])

    @contextmanager
    def _blaming_the_optimizer(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(
                f"{self._folder} holds another optimizer's state. {error} To start from its "
                "weights alone, use trainer.load_weights with a new work_dir."
            ) from None

    def restore(self, differences: list[str]) -> None:
        """Put back all but the data, and give one warning with all that is not as it was."""
        trainer, shared = self._trainer, self._shared
        engine = trainer._engine
        # Before the weights: some optimizers find a misfit only when they make their state.
        with self._blaming_the_optimizer():
            for name, step in trainer._steps.items():
                step.load_state_dict(shared["optimizers"][name])
        engine.weights.load(self._weights)
        engine.weights.load_extra_state(shared["model"])
        trainer._load_progress(shared["progress"])
        trainer.metrics._load(self.own["metrics"])
        if not self.same_ranks:
            differences = [
                f"the world size was {self._world_size} and is {trainer.world_size}, so the order "
                "of the data and the random draws change"
            ]
        if self._recast:
            differences = [*differences, f"the data type of {abridge(self._recast)} has changed"]
        hooks = trainer._stateful_hooks()
        states = {**shared["hooks"], **self.own["hooks"]}
        for name in hooks:
            if name in states:
                trainer._dispatcher.call(hooks[name], "load_state_dict", states[name])
        registered = {**shared["registered"], **self.own["registered"]}
        for name, (thing, _) in trainer._registered.items():
            if name in registered:
                thing.load_state_dict(registered[name])
        for name, rates in trainer._rates.items():
            differences += rates.load(shared["rates"][name], {hook.name for hook in trainer.hooks})
        for step in trainer._steps.values():
            differences += step.resume_differences()
        differences += _added_and_removed("hook", states, hooks)
        differences += _added_and_removed("registered state", registered, trainer._registered)
        if self._had_rank:
            trainer._random.set(self.own["random"])
        if differences:
            warn(
                f"The run resumed from {self._folder} will differ from an unbroken one: "
                f"{'; '.join(differences)}."
            )


def _added_and_removed(what: str, before: Collection[str], now: Collection[str]) -> list[str]:
    changes = {
        "was added and starts afresh": set(now) - set(before),
        "was removed, and its state is dropped": set(before) - set(now),
    }
    return [f"{what} {abridge(names)} {change}" for change, names in changes.items() if names]
