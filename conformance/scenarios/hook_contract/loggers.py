"""Loggers and trackers: each step appears once, whatever happens to the run."""

import csv
import io
import json
import os
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from hookcore import BaseTrainer, Hook, ProbeData
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    Transfers,
    crash_after,
    dot_trainer,
    logged_rows,
    ones,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.conformance._tracked import (
    QUIET_WANDB,
    Points,
    mlflow_points,
    needs,
    offline_trackers,
    tensorboard_points,
    tensorboard_reader,
    visualdl_points,
    wandb_points,
)
from hookcore.hooks import (
    CheckpointHook,
    CsvLogHook,
    EvalHook,
    LogHook,
    MlflowHook,
    ProgressHook,
    TensorboardLogHook,
    VisualDLHook,
    WandbHook,
)


def _crash_and_resume(kit: Kit, folder: Path, loggers: Callable[[], list[Hook]]) -> None:
    """Save at 10, crash at 15, and resume to 20. "attempt" tells who wrote a row."""

    def fit(attempt: int, *hooks: Hook) -> None:
        mark = On(after_train_iter=lambda trainer: trainer.log({"attempt": attempt}))
        trainer = dot_trainer(kit, *loggers(), CheckpointHook(10), mark, *hooks, work_dir=folder)
        trainer.fit(ones(20), ones(1), max_iters=20)

    with raises(Crash):
        fit(1, crash_after(15))
    fit(2)


def check_steps(points: Points, count: int, last_of_first_attempt: int) -> None:
    """With a gradient of 1 and a rate of 0.1, the loss in step n is -0.1 (n - 1)."""
    steps = range(1, count + 1)
    close(points("train/loss"), [(step, -0.1 * (step - 1)) for step in steps], "train/loss")
    attempts = [(step, 1 if step <= last_of_first_attempt else 2) for step in steps]
    equal(points("attempt"), attempts, "who wrote each step")


def _check_resumed(points: Points, last_of_first_attempt: int) -> None:
    check_steps(points, 20, last_of_first_attempt)
    close(points("val/loss"), [(20, -2.0)], "val/loss")


def jsonl_points(folder: Path) -> Points:
    return lambda name: [(it["step"], it[name]) for it in logged_rows(folder) if name in it]


def _table(folder: Path) -> list[dict[str, str]]:
    with (folder / "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def csv_points(folder: Path) -> Points:
    return lambda name: [(int(it["step"]), float(it[name])) for it in _table(folder) if it[name]]


def events_of(folder: Path) -> list[tuple[Any, ...]]:
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [(it["event"], it["step"], it.get("from_step")) for it in events]


@scenario
def files_have_each_step_once_after_a_crash(kit: Kit, folder: Path) -> None:
    _crash_and_resume(kit, folder, lambda: [LogHook(1), CsvLogHook(1)])
    _check_resumed(jsonl_points(folder), 10)
    _check_resumed(csv_points(folder), 10)
    equal(events_of(folder)[:2], [("checkpoint", 10, None), ("resume", 10, None)], "events")


@scenario
def a_raised_limit_gives_the_logs_of_an_unbroken_run(kit: Kit, folder: Path) -> None:
    for limit in (7, 7, 10, 12):
        trainer = dot_trainer(kit, LogHook(5), CsvLogHook(5), work_dir=folder)
        trainer.fit(ones(20), max_iters=limit)
    means = [(5, -0.2), (10, -0.7), (12, -1.05)]
    close(jsonl_points(folder)("train/loss"), means, "metrics.jsonl")
    close(csv_points(folder)("train/loss"), means, "metrics.csv")


@scenario
def the_csv_header_grows(kit: Kit, folder: Path) -> None:
    for epochs in (2, 4):
        trainer = dot_trainer(kit, CsvLogHook("1 epoch"), EvalHook("2 epochs"), work_dir=folder)
        trainer.fit(ones(2), ones(1), max_epochs=epochs)
    table = _table(folder)
    equal([(it["step"], it["epoch"]) for it in table], list(zip("2468", "0123", strict=True)))
    equal([it["val/loss"] for it in table[::2]], ["", ""], "epochs without an evaluation")
    close([float(it["val/loss"]) for it in table[1::2]], [-0.4, -0.8], "val/loss")


@scenario
def tensorboard_has_each_step_once_after_a_crash(kit: Kit, folder: Path) -> None:
    needs("tensorboard")
    _crash_and_resume(kit, folder / "a", lambda: [TensorboardLogHook(1)])
    _check_resumed(tensorboard_points(folder / "a" / "tensorboard"), 10)


@scenario
def tensorboard_takes_images_and_text_when_due(kit: Kit, folder: Path) -> None:
    needs("tensorboard", "PIL")
    from PIL import Image

    def offer(trainer: BaseTrainer) -> None:
        grey = kit.tensor(np.full((2, 3, 4, 1), trainer.step / 255, np.float32))
        trainer.probe("grey", ProbeData(grey, is_image=True))
        trainer.probe("note", f"at {trainer.step}")

    transfers = []
    for limit in (4, 8):
        offers = On(after_train_iter=offer, after_val_epoch=lambda it: it.probe("note", "judged"))
        spy = Transfers()
        trainer = dot_trainer(kit, offers, spy, TensorboardLogHook(4), work_dir=folder)
        trainer.fit(ones(4), ones(1), max_iters=limit)
        transfers += [it for it in spy.values if np.shape(it) == (2, 3, 4, 1)]
    equal(len(transfers), 2, "the number of transfers")
    reader = tensorboard_reader(folder / "tensorboard")
    images = reader.Images("train/grey/1")
    equal([it.step for it in images], [4, 8], "the steps of the images")
    for image in images:
        pixels = np.asarray(Image.open(io.BytesIO(image.encoded_image_string)))
        equal(pixels, np.full((3, 4), image.step, "u1"), "an image")
    for tag, texts in {"train/note": (b"at 4", b"at 8"), "val/note": (b"judged",) * 2}.items():
        found = [(it.step, it.tensor_proto.string_val[0]) for it in reader.Tensors(tag)]
        equal(found, list(zip((4, 8), texts, strict=True)), tag)


@scenario
def visualdl_has_each_step_once_after_a_crash(kit: Kit, folder: Path) -> None:
    needs("visualdl")
    with patch.dict(os.environ, HOME=str(folder)):  # where importing it makes a folder
        _crash_and_resume(kit, folder / "a", lambda: [VisualDLHook(1)])
        _check_resumed(visualdl_points(folder / "a" / "visualdl"), 10)


@scenario
def mlflow_continues_its_run(kit: Kit, folder: Path) -> None:
    needs("mlflow", "alembic")
    with offline_trackers(folder):
        _crash_and_resume(kit, folder, lambda: [MlflowHook(1)])
        _check_resumed(mlflow_points(folder), 15)


@scenario
def wandb_continues_its_run(kit: Kit, folder: Path) -> None:
    needs("wandb")
    with offline_trackers(folder):
        _crash_and_resume(kit, folder, lambda: [WandbHook(1, mode="offline", options=QUIET_WANDB)])
    _check_resumed(wandb_points(folder), 15)


@scenario
def the_bar_follows_a_resumed_run(kit: Kit, folder: Path) -> None:
    dot_trainer(kit, ProgressHook(False), work_dir=folder).fit(ones(3), max_epochs=1)
    with redirect_stderr(io.StringIO()) as screen:
        dot_trainer(kit, ProgressHook(True), work_dir=folder).fit(ones(3), max_epochs=2)
    for text in ("3/6", "6/6", "epoch 2"):
        expect(text in screen.getvalue(), f"{text!r} is not in the bar: {screen.getvalue()!r}")
