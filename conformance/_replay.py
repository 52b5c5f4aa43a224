"""Resuming a run from each of its boundaries."""

import random
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, Hook
from hookcore._run.run import run_of
from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import Saves, dot_trainer
from hookcore.conformance._kit import Kit
from hookcore.hooks import CheckpointHook


class KeepEveryBoundary(Hook):
    """Saves at every boundary, and copies the run's folder as a kill just then would leave it.

    It needs `CheckpointHook(background=False)`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._after = folder, "start"
        self.copies: list[Path] = []

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self._after = "iteration"
        trainer.request_checkpoint()

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        self._after = "epoch"
        trainer.request_checkpoint()

    def after_checkpoint(self, trainer: BaseTrainer, path: Path) -> None:
        copy = self._folder / str(len(self.copies)) / f"step {trainer.step} after the {self._after}"
        self.copies.append(copy)
        if trainer.is_main:
            shutil.copytree(path.parent.parent, copy)
        trainer.barrier()


class Diary(Saves, Hook):
    """Notes each epoch and iteration stage, its counters, and what `observe` returns there."""

    saved = ("entries",)

    def __init__(self, observe: Callable[[BaseTrainer], Any]) -> None:
        self._observe = observe
        self.entries: list[Any] = []
        for stage in ("before_epoch", "before_iter", "after_iter", "after_epoch"):
            setattr(self, stage, partial(self._note, stage))

    def _note(self, stage: str, trainer: BaseTrainer) -> None:
        counters = trainer.epoch, trainer.iter, trainer.inner_iter, trainer.step
        self.entries.append((stage, trainer.mode, *counters, self._observe(trainer)))


class _Samples(Saves, Hook):
    saved = ("seen",)

    def __init__(self) -> None:
        self.seen: list[float] = []

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self.seen += trainer.to_numpy(trainer.batch)[:, 0].tolist()
        random.random(), np.random.random()  # as dropout would, between the loader's own draws


def seed_by_hand(trainer: BaseTrainer, seed: int) -> None:
    """As a script may. Unlike `Trainer(seed=)`, that is no part of the run's identity."""
    run_of(trainer).state.random.seed(seed + 100 * trainer.rank)


def check_data_resumes(
    kit: Kit, folder: Path, make_data: Callable[[], Any], *make_hooks: Callable[[], Hook]
) -> list[float]:
    """Check two epochs of one-column batches from every boundary, and return their values."""

    def run(work_dir: Path, *more: Hook, seed: int) -> list[float]:
        samples = _Samples()
        hooks = [CheckpointHook(None, keep=1, background=False), *(it() for it in make_hooks)]
        trainer = dot_trainer(kit, *hooks, samples, *more, work_dir=work_dir)
        seed_by_hand(trainer, seed)
        trainer.fit(make_data(), max_epochs=2)
        return samples.seen

    boundaries = KeepEveryBoundary(folder / "boundaries")
    unbroken = run(folder / "unbroken", boundaries, seed=0)
    for copy in boundaries.copies[:-1]:  # with another seed: all must come from the checkpoint
        equal(run(copy, seed=1), unbroken, f"the samples of the run resumed from {copy.name}")
    return unbroken
