"""A dry run, a range test and a replay leave no trace."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import (
    ArrayLoader,
    BaseTrainer,
    CheckpointError,
    ConfigError,
    Hook,
    NonFiniteError,
    schedules,
)
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    dot_trainer,
    logged_rows,
    mlp_trainer,
    ones,
    rows,
    samples,
    squared_error,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.resume import Counter
from hookcore.conformance.scenarios.own_loop.checkpoint_files import Keeps
from hookcore.hooks import (
    BackwardHook,
    CheckpointHook,
    EarlyStopHook,
    LogHook,
    LrHook,
    ModelEmaHook,
)


class _Shuffled:
    def __init__(self, rank: int) -> None:
        self.order, self.passes = np.random.default_rng(rank), 0

    def __len__(self) -> int:
        return 6

    def __iter__(self) -> Any:
        self.passes += 1
        return (samples(4, seed=int(it) + self.passes) for it in self.order.integers(999, size=6))


def _fit_after(kit: Kit, rank: int, folder: Path, has_trials: bool) -> Any:
    counter, warmup = Counter(), LrHook(factor=schedules.cosine(), warmup=2)
    hooks = BackwardHook(2), warmup, ModelEmaHook(0.5), counter, LogHook(1)
    trainer = mlp_trainer(kit, *hooks, dropout=0.3, batchnorm=True, work_dir=folder / "run")
    data, found = (_Shuffled(rank), ArrayLoader(samples(8), 2)), []
    for epochs in (1, 2):
        if has_trials:
            equal(sorted(trainer.dry_run(*data)), ["train/loss", "val/loss"])
            trainer.find_lr(data[0], iters=5)
            expect(epochs > 1 or not folder.exists(), "a trial has left a folder")
        found += [trainer.evaluate(data[1]), trainer.step, counter.count]
        found.append(trainer.fit(*data, max_epochs=epochs))
    return found, trainer.get_weights(), logged_rows(folder / "run") if rank == 0 else None


@about("update")
def fit_gives_the_same_bits_after_a_trial(kit: Kit, folder: Path) -> None:
    equal(_fit_after(kit, 0, folder / "a", True), _fit_after(kit, 0, folder / "b", False))


@about("update")
def a_trial_runs_on_ranks(kit: Kit, folder: Path) -> None:
    tried, plain = (on_ranks(kit, _fit_after, folder / it, it == "a") for it in "ab")
    equal(tried, plain)


@about("update")
def a_dry_run_finds_what_would_end_a_long_one(kit: Kit, folder: Path) -> None:
    def broken(model: Any, batch: Any) -> Any:
        raise Crash

    (folder / "file").touch()
    troubles: list[tuple[type[Exception], str, list[Hook], dict[str, Any]]] = [
        (ConfigError, "val/los'", [EarlyStopHook("val/los", "min")], {}),
        (Crash, "", [], {"eval_fn": broken}),
        (CheckpointError, "is an object", [Keeps({"handle": object()})], {}),
        (ConfigError, "Cannot write to the work_dir", [], {"work_dir": folder / "file" / "run"}),
    ]
    for kind, message, hooks, options in troubles:
        trainer = dot_trainer(kit, *hooks, **{"work_dir": folder / "run", **options})
        with raises(kind, message):
            trainer.dry_run(ones(1000), ones(1000))
        equal((trainer.step, w_of(trainer), os.listdir(folder)), (0, 0.0, ["file"]))
    with raises(ConfigError, "use up"):
        trainer = dot_trainer(kit)
        trainer.dry_run(iter(ones(3)))


@about("update")
def the_range_test_follows_the_arithmetic_and_stops_at_divergence(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, w=[1.0], loss_fn=lambda model, x: (model(x) ** 2).mean())
    result, w = trainer.find_lr(ones(7), start=1e-4, end=100, iters=61), 1.0
    losses: list[float] = []
    for lr in result.lrs:
        losses, w = [*losses, w**2], w * (1 - 2 * lr)
    close(result.lrs[:31:10], [1e-4, 1e-3, 1e-2, 1e-1])
    close(result.losses[:36], losses[:36], tolerance=1e-4)
    expect(len(result.lrs) < 61 and 0.005 < (result.suggestion or 0) < 0.2, f"{vars(result)}")
    close([w_of(trainer), trainer.lr], [1, 0.1])


@about("update")
def a_replay_brings_back_the_step_that_was_not_finite(kit: Kit, folder: Path) -> None:
    def build() -> BaseTrainer:
        hooks = CheckpointHook(3), LrHook(factor=schedules.linear()), LogHook(1), before
        return mlp_trainer(kit, *hooks, dropout=0.3, work_dir=folder)

    def files() -> Any:
        return {it: it.read_bytes() for it in folder.rglob("*") if it.is_file()}

    before = On(
        before_train_iter=lambda it: it.get_weights(),
        after_train_iter=lambda it: float(it.to_numpy(it.outputs["loss"])),
    )
    data = [samples(4, seed=it) for it in range(8)]
    data[5][0][0, 0] = np.nan
    with raises(NonFiniteError, r"trainer.replay\(train_data, 6\)"):
        (first := build()).fit(data, max_epochs=2)
    written, seen = files(), list(before.seen)
    for trainer, step in ((first, 6), (build(), 5), (build(), 2)):
        [batch] = trainer.replay(data, step, max_epochs=2 if step == 2 else None)
        equal(trainer.get_weights(), seen[2 * step - 2], f"the weights before step {step}")
        loss = float(trainer.to_numpy(squared_error(trainer.model, batch)))
        close(np.nan_to_num(loss, nan=-1), np.nan_to_num(seen[2 * step - 1], nan=-1), "the loss")
    equal(files(), written, "the files")
    with raises(CheckpointError, "no checkpoint from before step 2"):
        first.replay(data, 2)
    with raises(ConfigError, "ends at step 2, before step 9"):
        dot_trainer(kit).replay(rows(1, 2), 9, max_epochs=1)
