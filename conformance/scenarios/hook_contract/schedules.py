"""Learning rates, and the hooks that follow a metric."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ConfigError, Hook, schedules
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import On, dot_trainer, mean_output, ones, scores, w_of
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import BackwardHook, EarlyStopHook, EvalHook, LrHook, ReduceLrOnPlateauHook


def check_rates(
    kit: Kit, wanted: list[float], *hooks: Hook, batches: int, epochs: int = 1, **options: Any
) -> None:
    """Every gradient is 1, so each change of `w` is the rate that was really used."""
    model = kit.dot([0.0])
    optimizer = kit.optimizer(model, "sgd", 0.4)
    if options.pop("native", False):
        options["scheduler"] = kit.halving_scheduler(optimizer, 0.4)
    seen = On(after_train_iter=lambda trainer: (trainer.lr, w_of(trainer)))
    trainer = kit.trainer(model, optimizer, mean_output, hooks=[LrHook(**options), *hooks, seen])
    trainer.fit(ones(batches), ones(1), max_epochs=epochs)
    reported, weights = zip(*seen.seen, strict=True)
    close(-np.diff([0, *weights]), wanted, "the rates used")
    close(reported, wanted, "trainer.lr")


@scenario
def a_factor_counts_updates_not_batches(kit: Kit, folder: Path) -> None:
    wanted = [0.4, 0.3, 0.2, 0.1]
    check_rates(kit, wanted, BackwardHook(accumulate=4), batches=16, factor=schedules.linear())


@scenario
def a_factor_by_iteration_and_by_epoch(kit: Kit, folder: Path) -> None:
    cosine = [0.2 * (1 + math.cos(math.pi * t / 4)) for t in range(4)]
    check_rates(kit, cosine, batches=2, epochs=2, factor=schedules.cosine())
    by_epoch = {"factor": schedules.step(1, 0.5), "by": "epoch"}
    check_rates(kit, [0.4, 0.4, 0.2, 0.2], batches=2, epochs=2, **by_epoch)


@scenario
def a_native_scheduler(kit: Kit, folder: Path) -> None:
    check_rates(kit, [0.4, 0.2, 0.1, 0.05], batches=2, epochs=2, native=True)


@scenario
def a_hooks_factor_multiplies_the_loops_own_schedule(kit: Kit, folder: Path) -> None:
    triple: Hook = On(
        before_train_iter=lambda it: it.set_lr_factor(triple, 3 if it.step % 2 else None)
    )
    check_rates(kit, [0.4, 0.6, 0.1, 0.15], triple, batches=2, epochs=2, native=True)


@scenario
def a_plateau_multiplies_the_schedule(kit: Kit, folder: Path) -> None:
    for schedule in ({"native": True}, {"factor": schedules.step(1, 0.5)}):
        plateau = ReduceLrOnPlateauHook("val/score", "max", factor=0.1, patience=1, cooldown=1)
        wanted = [0.4, 0.2, 0.1 / 10, 0.05 / 10, 0.025 / 100]
        check_rates(kit, wanted, plateau, scores([1] * 5), batches=1, epochs=5, **schedule)


@scenario
def early_stop(kit: Kit, folder: Path) -> None:
    for values, options, last_step, best_step in (
        ([1.0, 0.9, 0.95, 0.96, 0.97, 0.98], {"mode": "min", "patience": 3}, 5, 2),
        ([0.5, 0.6, 0.7, 0.8, 0.7, 0.9], {"mode": "max", "patience": 2}, 6, 6),
        ([1.0, 0.99, 0.98, 0.1, 0.1, 0.1], {"mode": "min", "patience": 2, "min_delta": 0.05}, 3, 1),
        ([math.nan, -3.0, -4.0, -2.0, -5.0, -6.0], {"mode": "max", "patience": 9}, 6, 4),
    ):
        stop = EarlyStopHook("val/score", restore_best=True, **options)  # type: ignore[arg-type]
        trainer = dot_trainer(kit, stop, scores(values))
        trainer.fit(ones(1), ones(1), max_epochs=6)
        equal([trainer.step, stop.best], [last_step, values[best_step - 1]], f"with {values}")
        close(w_of(trainer), -0.1 * best_step, "the restored weight")


@scenario
def a_monitor_needs_a_direction_and_a_real_metric(kit: Kit, folder: Path) -> None:
    with raises(ConfigError, 'mode="min" or mode="max"'):
        EarlyStopHook("f1", patience=2)
    trainer = dot_trainer(kit, EarlyStopHook("val/los", "min"))
    with raises(ConfigError, "'val/los'", "train/loss, val/loss", "Did you mean 'val/loss'"):
        trainer.fit(ones(2), ones(1), max_epochs=5)
    equal(trainer.step, 2, "the step at which it was noticed")


@scenario
def intervals_count_updates(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, BackwardHook(accumulate=4), EvalHook(4))
    equal(trainer.fit(ones(10), ones(1), max_epochs=4).steps["val/loss"], [4, 8, 12])
