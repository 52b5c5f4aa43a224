"""RollbackHook."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, Hook, NonFiniteError
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    crash,
    crash_after,
    dot_trainer,
    logged_rows,
    mlp_trainer,
    rows,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.hooks import CheckpointHook, LogHook, RollbackHook


def _clean_and_spoilt(at: int, factor: float) -> tuple[list[Any], list[Any]]:
    clean = list(ArrayLoader(samples(96), 8))
    return clean, [*clean[:at], (clean[0][0], clean[0][1] * factor), *clean[at:]]


def _trainer(kit: Kit, work_dir: Path, *hooks: Hook) -> BaseTrainer:
    usual = CheckpointHook(5), LogHook(1)
    return mlp_trainer(kit, *usual, *hooks, dropout=0.1, batchnorm=True, work_dir=work_dir)


@about("checkpoints")
def the_run_equals_one_without_the_bad_batch(kit: Kit, folder: Path) -> None:
    reference = _trainer(kit, folder / "clean")
    wanted = reference.fit(_clean_and_spoilt(0, 1)[0], max_epochs=1)
    for name, at, factor in (("first", 0, np.nan), ("spike", 8, 1000.0)):
        trainer = _trainer(kit, folder / name, RollbackHook())
        equal(trainer.fit(_clean_and_spoilt(at, factor)[1], max_epochs=1), wanted, "the history")
        equal(trainer.get_weights(), reference.get_weights(), "the weights")
        equal(logged_rows(folder / name), logged_rows(folder / "clean"), "the log")


@about("checkpoints")
def the_record_survives_a_kill(kit: Kit, folder: Path) -> None:
    on_return = On(before_train_iter=lambda it: it.resume_step is None or crash(it))
    data = _clean_and_spoilt(7, np.nan)[1]
    with raises(Crash):
        _trainer(kit, folder, RollbackHook(lr_factor=0.5), on_return).fit(data, max_epochs=1)
    rollback = RollbackHook(1, lr_factor=0.5)
    trainer = _trainer(kit, folder, rollback, crash_after(99))
    trainer.fit(data, max_epochs=1)
    equal([(it["step"], it["left out"]) for it in rollback.rollbacks], [(8, [[0, 7]])])
    close([trainer.resume_step, trainer.step, trainer.lr], [5, 12, 0.005])


@about("checkpoints")
def an_earlier_cause_is_found(kit: Kit, folder: Path) -> None:
    # The sixth batch's own loss is fine, but its update makes every later loss huge.
    data = rows(*[0.0] * 5, -1e4, *[1e-3] * 6)
    rollback = RollbackHook(min_spike=0.5)
    trainer = dot_trainer(kit, CheckpointHook(1, keep=None), rollback, lr=1.0, work_dir=folder)
    trainer.fit(data, max_epochs=1)
    equal([len(it["left out"]) for it in rollback.rollbacks], [1, 4], "iterations left out")
    close(w_of(trainer), -4e-3, "w")


@about("checkpoints")
def it_gives_up(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, RollbackHook(2), work_dir=folder)
    with raises(NonFiniteError, "gives up", "max_rollbacks=2"):
        trainer.fit(rows(1, *[np.nan] * 20), max_epochs=1)
