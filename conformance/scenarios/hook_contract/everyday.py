"""Functions as hooks, short evaluations, time limits, freezing, and written predictions."""

import json
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, ConfigError, Hook, on
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash_after,
    dot_trainer,
    logged_rows,
    ones,
    pair_trainer,
    pair_values,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import (
    CheckpointHook,
    EarlyStopHook,
    EvalHook,
    FreezeHook,
    LogHook,
    PredictionWriterHook,
    ReduceLrOnPlateauHook,
    TimeLimitHook,
)


@scenario
def a_function_runs_at_its_stage_and_interval(kit: Kit, folder: Path) -> None:
    seen: dict[str, list[int]] = {}

    def noting(stage: str, every: Any) -> Hook:
        return on(stage, every)(lambda it: seen.setdefault(stage, []).append(it.step))

    intervals = {"before_train_iter": 4, "after_train_iter": 4, "after_train_epoch": 2}
    hooks = [noting(*it) for it in {**intervals, "after_val_iter": 2, "after_run": None}.items()]
    dot_trainer(kit, *hooks).fit(ones(3), ones(3), max_epochs=3)
    wanted = {"before_train_iter": [3, 7], "after_train_iter": [4, 8], "after_train_epoch": [6]}
    equal(seen, {**wanted, "after_val_iter": [3, 6, 9], "after_run": [9]}, "the steps")


# Evaluation


@scenario
def the_evaluation_at_the_start_happens_once(kit: Kit, folder: Path) -> None:
    def build(*more: Hook) -> BaseTrainer:
        hooks = EvalHook(2, at_start=True), CheckpointHook(2), LogHook(None), evaluations
        return dot_trainer(kit, *hooks, *more, w=[1.0], work_dir=folder)

    evaluations = On(after_val_epoch=lambda it: it.step)
    with raises(Crash):
        build(crash_after(3)).fit(ones(4), ones(1), max_epochs=1)
    history = build().fit(ones(4), ones(1), max_epochs=1)
    equal([evaluations.seen, history.steps["val/loss"]], [[0, 2, 4]] * 2, "the evaluated steps")
    close([it["val/loss"] for it in logged_rows(folder)], [1.0, 0.8, 0.6], "the logged losses")


@scenario
def the_start_is_the_score_to_beat(kit: Kit, folder: Path) -> None:
    stop = EarlyStopHook("val/loss", "max", patience=2, restore_best=True)
    trainer = dot_trainer(kit, EvalHook(1, at_start=True), stop, w=[1.0])
    trainer.fit(ones(5), ones(1), max_epochs=1)
    close([trainer.step, w_of(trainer)], [2, 1.0], "the last step and the restored weight")


# Time limits


def _in_calls(kit: Kit, rank: int, folder: Path, limit: Any) -> Any:
    """Each evaluation halves the rate, so one too many shows in the weight."""
    stops: list[int] = []
    while not stops or stops[-1] < 4:
        hooks = [EvalHook(2), ReduceLrOnPlateauHook("val/loss", "max", factor=0.5, patience=1)]
        trainer = dot_trainer(kit, *hooks, TimeLimitHook(limit), work_dir=folder)
        data = ArrayLoader(np.ones((4 * trainer.world_size, 1), "f4"), 1)
        history = trainer.fit(data, ones(2), max_iters=4)
        stops.append(trainer.step)
    return [stops, history.steps["val/loss"], round(w_of(trainer), 6)]


@scenario
def a_time_limit_ends_one_call_and_the_next_goes_on(kit: Kit, folder: Path) -> None:
    equal(_in_calls(kit, 0, folder, "1e-6 s"), [[1, 2, 3, 4], [2, 4], -0.4], "the run")


@scenario
def a_time_limit_leaves_room_for_an_iteration(kit: Kit, folder: Path) -> None:
    slow = On(before_train_iter=lambda _: time.sleep(0.4))
    trainer = dot_trainer(kit, TimeLimitHook(0.7), slow, work_dir=folder)
    trainer.fit(ones(9), max_epochs=1)
    equal([trainer.step, trainer.is_paused, trainer.checkpoint_steps()], [1, True, [1]], "the end")


def _one_rank_is_late(kit: Kit, rank: int, folder: Path) -> Any:
    return _in_calls(kit, rank, folder, "1e-6 s" if rank else "1 h")


@scenario
def a_time_limit_stops_all_ranks_at_one_step(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _one_rank_is_late, folder), [[[1, 2, 3, 4], [2, 4], -0.4]] * 2, "the runs")


# Freezing


@scenario
def a_frozen_part_thaws_on_time_also_after_a_resume(kit: Kit, folder: Path) -> None:
    for until, crash_at, updates in ((3, 2, 3), (3, 4, 3), ("2 epochs", 4, 2), (None, 2, 0)):
        options: dict[str, Any] = {"work_dir": folder / f"{until}-{crash_at}"}
        with raises(Crash):
            hooks = FreezeHook("a", until), CheckpointHook(1), crash_after(crash_at)
            pair_trainer(kit, *hooks, **options).fit(ones(2), max_epochs=3)
        trainer = pair_trainer(kit, FreezeHook("a", until), CheckpointHook(None), **options)
        trainer.fit(ones(2), max_epochs=3)
        close(pair_values(trainer), [-0.1 * updates, -0.6], f"a and b with until={until}")


@scenario
def overlapping_freezes_and_a_second_call(kit: Kit, folder: Path) -> None:
    trainer = pair_trainer(kit, FreezeHook("a", 1), FreezeHook(["a.*"], 3))
    for limit in (2, 4, 5):
        trainer.fit(ones(5), max_iters=limit)
    close(pair_values(trainer), [-0.2, -0.5], "a and b")
    with raises(ConfigError, "'c' matches nothing"):
        pair_trainer(kit, FreezeHook("c")).fit(ones(1), max_epochs=1)


def _freeze_on_ranks(kit: Kit, rank: int) -> Any:
    trainer = pair_trainer(kit, FreezeHook("a", 2))
    trainer.fit(rows(*[1 + 2 * rank] * 3), max_epochs=1)
    return pair_values(trainer)


@scenario
def ranks_thaw_together(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _freeze_on_ranks), [[-0.2, -0.6]] * 2, "a and b")


# Predictions


def _written(folder: Path, key: str = "predictions") -> list[float]:
    values: list[float] = []
    for path in (paths := sorted(folder.glob("*.npz"))):
        with np.load(path) as arrays:
            values += arrays[key].tolist()
    equal(json.loads((folder / "done.json").read_text()), {"batches": len(paths)}, "done.json")
    return values


def write(kit: Kit, rank: int, folder: Path) -> Any:
    trainer = dot_trainer(kit, PredictionWriterHook(folder), w=[2.0])
    trainer.predict(ArrayLoader(np.ones((30, 1), "f4"), 2))  # longer than the one that follows
    results = trainer.predict(ArrayLoader(np.arange(21, dtype="f4")[:, None], 2), keep=False)
    return [results, _written(folder), _written(next((folder / "set-aside").iterdir()))]


WRITTEN = [[], list(range(0, 42, 2)), [2] * 30]


@scenario
def predictions_are_written_in_order(kit: Kit, folder: Path) -> None:
    equal(write(kit, 0, folder), WRITTEN, "the results, the files, and those set aside")


@scenario
def predictions_are_written_as_they_come_and_not_kept(kit: Kit, folder: Path) -> None:
    outputs: list[Any] = []

    def look(trainer: BaseTrainer) -> Any:
        outputs.append(weakref.ref(trainer.outputs["y"]))
        return len(list(folder.glob("step-1/*.npz"))), sum(it() is not None for it in outputs)

    def predict(trainer: BaseTrainer) -> None:
        trainer.predict(rows(*range(6)), lambda model, x: {"y": model(x)}, keep=False)

    watch = On("LOWEST", after_predict_iter=look)
    trainer = dot_trainer(kit, PredictionWriterHook(folder), watch, at_step(1, predict), lr=1.0)
    trainer.fit(ones(1), max_epochs=1)
    equal([files for files, _ in watch.seen], [1, 2, 3, 4, 5, 6], "the files after each batch")
    expect(max(alive for _, alive in watch.seen) <= 2, f"Outputs pile up: {watch.seen}")
    equal(_written(folder / "step-1", "y"), [0, -1, -2, -3, -4, -5], "the predictions")
