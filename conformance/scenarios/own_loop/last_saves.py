"""Trained steps are saved whatever ends the run, and nothing that was written is erased."""

import json
import os
import random
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, ConfigError, Preempted
from hookcore.conformance._expect import close, equal, expect, raises, warns
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash_after,
    dot_trainer,
    logged_rows,
    ones,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.hooks import (
    BackwardHook,
    CheckpointHook,
    CsvLogHook,
    LogHook,
    ModelEmaHook,
    RollbackHook,
    SafetensorsHook,
)


def _evaluate_through_a_signal(kit: Kit, rank: int, folder: Path) -> Any:
    def send(trainer: BaseTrainer) -> None:
        if trainer.resume_step is None and trainer.inner_iter == 2 and trainer.is_main:
            signal.raise_signal(signal.SIGTERM)

    def fit(hook: On) -> BaseTrainer:
        trainer = dot_trainer(kit, hook, work_dir=folder)
        trainer.fit(ones(4), rows(*range(41)), max_epochs=2)
        return trainer

    with raises(Preempted):
        fit(cut := On(after_val_iter=send))
    expect(len(cut.seen) <= 6, f"{len(cut.seen)} batches were evaluated")
    trainer = fit(On())
    steps = 4 // trainer.world_size
    equal((trainer.resume_step, trainer.history.steps["val/loss"]), (steps, [steps, 2 * steps]))
    close(trainer.history["val/loss"], [-2.0 * steps, -4.0 * steps])


@about("signals")
def a_signal_cuts_an_evaluation_short_and_the_resume_makes_it(kit: Kit, folder: Path) -> None:
    _evaluate_through_a_signal(kit, 0, folder)


@about("signals")
def ranks_leave_an_evaluation_together(kit: Kit, folder: Path) -> None:
    on_ranks(kit, _evaluate_through_a_signal, folder)


@about("checkpoints")
def an_evaluation_that_fails_saves_the_trained_weights(kit: Kit, folder: Path) -> None:
    def crash(trainer: BaseTrainer) -> None:
        if trainer.resume_step is None:
            raise Crash

    def fit() -> BaseTrainer:
        trainer = dot_trainer(kit, ModelEmaHook(0.5), On(after_val_iter=crash), work_dir=folder)
        trainer.fit(ones(2), ones(1), max_epochs=2)
        return trainer

    with raises(Crash):
        fit()
    trainer = fit()
    close([trainer.resume_step, w_of(trainer)], [2, -0.4])
    close(trainer.history["val/loss"], [-0.125, -0.30625])


class _Failing:
    """Draws from its own generator and the global one, and then perhaps fails."""

    def __init__(self, fails_at: int | None) -> None:
        self.own, self._fails_at = np.random.default_rng(0), fails_at

    def __iter__(self) -> Iterator[Any]:
        for at in range(40):
            value = self.own.random() + random.random()
            if at == self._fails_at:
                raise Crash
            yield from rows(value)


@about("data", "checkpoints")
def a_loader_that_fails_loses_no_step(kit: Kit, folder: Path) -> None:
    def fit(fails_at: int | None, work_dir: Path | None) -> BaseTrainer:
        trainer = dot_trainer(kit, BackwardHook(accumulate=2), work_dir=work_dir, seed=0)
        trainer.fit(_Failing(fails_at), max_epochs=2)
        return trainer

    for fails_at in (3, 31):
        with raises(Crash):
            fit(fails_at, folder / str(fails_at))
        resumed = fit(None, folder / str(fails_at))
        equal((resumed.resume_step, w_of(resumed)), (fails_at // 2, w_of(fit(None, None))))


@about("checkpoints")
def checkpoints_of_a_course_that_was_left_are_set_aside(kit: Kit, folder: Path) -> None:
    dot_trainer(kit, CheckpointHook(2), work_dir=folder).fit(ones(20), max_iters=6)
    trainer = dot_trainer(kit, CheckpointHook(4, keep=1), work_dir=folder)
    trainer.fit(ones(20), max_iters=8, resume=folder / "checkpoints" / "step-00000002")
    wanted = ["step-00000008", "superseded-step-00000004", "superseded-step-00000006"]
    equal(sorted(os.listdir(folder / "checkpoints")), wanted)


@about("checkpoints")
def a_run_from_another_runs_path_goes_on_from_its_own(kit: Kit, folder: Path) -> None:
    def fit(source: str, limit: int) -> int | None:
        trainer = dot_trainer(kit, work_dir=folder / "own")
        trainer.fit(ones(20), max_iters=limit, resume=folder / source)
        return trainer.resume_step

    for name, limit in (("a", 2), ("b", 9)):
        dot_trainer(kit, work_dir=folder / name).fit(ones(20), max_iters=limit)
    equal([fit("a", 6), fit("a", 8), fit("b", 10)], [2, 6, 9])
    expect((folder / "own/previous-1/checkpoints/step-00000008").exists(), "step 8 was erased")


@about("checkpoints")
def rows_that_a_run_leaves_behind_are_set_aside(kit: Kit, folder: Path) -> None:
    def fit(*hooks: Any, **options: Any) -> None:
        trainer = dot_trainer(kit, LogHook(1), CsvLogHook(1), *hooks, work_dir=folder)
        trainer.fit(ones(5), **options)

    with raises(Crash):
        fit(crash_after(3), max_epochs=2)
    fit(max_epochs=2)
    fit(max_iters=6, resume=folder / "checkpoints" / "step-00000005")
    equal([it["step"] for it in logged_rows(folder)], [1, 2, 3, 4, 5, 6])
    for why, steps in (
        ("restarted-1", [1, 2, 3]),
        ("superseded-after-step-5-1", [5, 6, 7, 8, 9, 10]),
    ):
        lines = (folder / "set-aside" / f"{why}.metrics.jsonl").read_text().splitlines()
        equal([json.loads(it)["step"] for it in lines], steps, why)
        lines = (folder / "set-aside" / f"{why}.metrics.csv").read_text().splitlines()
        equal([it.partition(",")[0] for it in lines], ["step", *map(str, steps)], why)


@about("checkpoints")
def no_weights_file_of_a_rolled_back_step_stays(kit: Kit, folder: Path) -> None:
    for keep in (2, None):
        run = folder / str(keep)
        hooks = RollbackHook(), SafetensorsHook(2, keep=keep)
        dot_trainer(kit, *hooks, work_dir=run).fit(ones(3) + rows(np.nan), max_epochs=1)
        equal(sorted(os.listdir(run / "safetensors")), [f"step-{it}.safetensors" for it in (2, 3)])


@about("checkpoints")
def any_legal_folder_name_works_and_a_vanished_folder_is_named(kit: Kit, folder: Path) -> None:
    run = folder / ("lr[0.1] {a,b} 100%20 #é" + ("" if os.name == "nt" else "*?::x"))
    for epochs in (1, 2):
        trainer = dot_trainer(kit, work_dir=run)
        trainer.fit(ones(2), max_epochs=epochs)
    equal(trainer.resume_step, 2)
    if os.name == "nt":  # where a folder in use cannot be removed
        return
    trainer = dot_trainer(kit, at_step(5, lambda _: shutil.rmtree(run)), work_dir=run)
    with warns("has been removed"):
        trainer.fit(ones(2), max_epochs=3)
    equal(trainer.checkpoint_steps(), [6])


def _in_a_folder_of_its_own(kit: Kit, rank: int, folder: Path) -> int:
    trainer = dot_trainer(kit, work_dir=folder / str(rank))
    with raises(ConfigError, "storage that all ranks share"):
        trainer.fit(ones(4), max_epochs=1)
    return trainer.step


@about("checkpoints")
def a_folder_that_the_ranks_do_not_share_is_refused_at_once(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _in_a_folder_of_its_own, folder), [0, 0])
