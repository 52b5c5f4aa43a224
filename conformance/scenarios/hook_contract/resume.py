"""A resumed run equals the unbroken run."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, ConfigError, Hook, schedules
from hookcore._run.run import run_of
from hookcore.conformance._expect import close, equal, raises, warns
from hookcore.conformance._fixtures import (
    Crash,
    On,
    Saves,
    crash_after,
    dot_trainer,
    logged_rows,
    mlp_trainer,
    ones,
    rows,
    samples,
    scores,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._replay import Diary, KeepEveryBoundary
from hookcore.conformance._scenario import scenario
from hookcore.hooks import (
    BackwardHook,
    CheckpointHook,
    EarlyStopHook,
    EvalHook,
    LogHook,
    LrHook,
    ModelEmaHook,
    ReduceLrOnPlateauHook,
)


class Counter(Saves, Hook):
    saved = ("count",)

    def __init__(self, every: int = 1, name: str | None = None) -> None:
        super().__init__(name=name)
        self.every, self.count = every, 0

    def before_run(self, trainer: BaseTrainer) -> None:
        self.count = 0

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self.count += self.every_n_iters(trainer, self.every)


def _all_that_happens(trainer: BaseTrainer) -> Any:
    return trainer.lr, trainer.updates, random.random(), np.random.random()


def check_every_boundary(kit: Kit, folder: Path, world_size: int = 1) -> None:
    def run(work_dir: Path, *more: Hook) -> Any:
        hooks = [
            BackwardHook(accumulate=2, clip_norm=1.0),
            LrHook(factor=schedules.cosine(), warmup=3),
            ReduceLrOnPlateauHook("val/loss", "max", factor=0.5, patience=1),
            ModelEmaHook(0.8),
            EarlyStopHook("val/loss", "min", patience=9),
            EvalHook(2),
            EvalHook("1 epoch"),
            LogHook(2),
            CheckpointHook(None, background=False),
            Counter(2),
            Diary(_all_that_happens),
        ]
        trainer = mlp_trainer(kit, *hooks, *more, dropout=0.3, batchnorm=True, work_dir=work_dir)
        train_data = ArrayLoader(samples(20 * world_size), 4, shuffle=True)  # windows of 2, 2 and 1
        history = trainer.fit(train_data, ArrayLoader(samples(4), 4), max_epochs=2)
        trainer.barrier()  # rank 0 has finished the log
        theirs = ["optimizers"] * ("checkpoints" in kit.host_owns)
        parts = run_of(trainer).registry.collect(without=theirs).merged()
        return trainer.to_numpy(
            {
                "weights": trainer.get_weights(),
                "optimizer": None if theirs else parts["optimizers"]["main"]["state"],
                "hooks": parts["hooks"],
                "history": [history, history.steps],
                "metrics": parts["metrics"],
                "log": logged_rows(work_dir),
            }
        )

    boundaries = KeepEveryBoundary(folder / "boundaries")
    unbroken = run(folder / "unbroken", boundaries)
    wanted = 8 if kit.has_boundary_before_epochs_end else 6
    equal(len(boundaries.copies), wanted, "the number of boundaries")
    for copy in boundaries.copies:
        equal(run(copy), unbroken, f"the run resumed from {copy.name}")


@scenario
def from_every_boundary(kit: Kit, folder: Path) -> None:
    check_every_boundary(kit, folder)


def crash_and_resume(
    build: Callable[..., BaseTrainer], fit: Callable[[BaseTrainer], Any], step: int
) -> BaseTrainer:
    with raises(Crash):
        fit(build(crash_after(step)))
    trainer = build()
    fit(trainer)
    return trainer


@scenario
def a_finished_run_does_nothing_until_its_limit_is_raised(kit: Kit, folder: Path) -> None:
    first = dot_trainer(kit, work_dir=folder).fit(ones(2), ones(1), max_epochs=1)
    stages = On(before_iter=lambda it: it.step, after_checkpoint=lambda _, path: path.name)
    equal(dot_trainer(kit, stages, work_dir=folder).fit(ones(2), ones(1), max_epochs=1), first)
    equal(stages.seen, [], "what happened")
    longer = dot_trainer(kit, work_dir=folder).fit(ones(2), ones(1), max_epochs=2)
    close(longer["val/loss"], [-0.2, -0.4])


@scenario
def early_stop_keeps_its_count_and_stays_stopped(kit: Kit, folder: Path) -> None:
    def build(*more: Hook) -> BaseTrainer:
        stop = EarlyStopHook("val/score", "min", patience=3, restore_best=True)
        values = scores([1.0, 0.9, 0.95, 0.96, 0.97, 0.98])
        return dot_trainer(kit, CheckpointHook(priority=0), stop, values, *more, work_dir=folder)

    def fit(trainer: BaseTrainer) -> None:
        trainer.fit(ones(1), ones(1), max_epochs=6)

    resumed, again = crash_and_resume(build, fit, 4), build()
    fit(again)
    close(
        [[it.resume_step, it.step, w_of(it)] for it in (resumed, again)],
        [[4, 5, -0.2], [5, 5, -0.2]],
    )


@scenario
def hook_state_goes_by_name(kit: Kit, folder: Path) -> None:
    with raises(ConfigError, "Two hooks with state are named 'Counter'"):
        dot_trainer(kit, Counter(2), Counter(3)).fit(ones(1), max_epochs=1)
    dot_trainer(kit, Counter(2, "a"), Counter(3, "b"), work_dir=folder).fit(ones(6), max_epochs=2)
    b, a = Counter(3, "b"), Counter(2, "a")
    dot_trainer(kit, b, a, work_dir=folder).fit(ones(6), max_epochs=2)
    equal([a.count, b.count], [6, 4])
    with warns("hook c was added.*hook b was removed"):
        dot_trainer(kit, a, Counter(name="c"), work_dir=folder).fit(ones(6), max_epochs=2)


@scenario
def the_average_and_the_weights_are_not_exchanged(kit: Kit, folder: Path) -> None:
    evaluated = On(after_val_epoch=lambda trainer: trainer.metrics.latest("val/loss"))

    def build(*more: Hook) -> BaseTrainer:
        hooks = ModelEmaHook(0.5), EvalHook(2), CheckpointHook(2), evaluated
        return dot_trainer(kit, *hooks, *more, lr=1.0, work_dir=folder)

    trainer = crash_and_resume(build, lambda it: it.fit(rows(-1, -1, -1), ones(1), max_epochs=1), 2)
    close([*evaluated.seen, w_of(trainer)], [1.25, 2.125, 3])


@scenario
def the_log_drops_what_came_after_the_checkpoint(kit: Kit, folder: Path) -> None:
    def build(*more: Hook) -> BaseTrainer:
        which = On(after_train_iter=lambda trainer: trainer.log({"run": 1 if more else 2}))
        return dot_trainer(kit, LogHook(1), CheckpointHook(10), which, *more, work_dir=folder)

    crash_and_resume(build, lambda trainer: trainer.fit(ones(20), max_epochs=1), 15)
    found = [(row["step"], row["run"]) for row in logged_rows(folder)]
    equal(found, [(step, 1 if step <= 10 else 2) for step in range(1, 21)], "steps and runs")
