"""Clipping computes the gradient's norm, so that is logged."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, Hook
from hookcore.conformance._expect import close, equal, expect
from hookcore.conformance._fixtures import On, dot_trainer, logged_rows, rows
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook, LogHook


def _norms(kit: Kit, folder: Path, data: list[Any], *hooks: Hook, **options: Any) -> list[Any]:
    dot_trainer(kit, *hooks, LogHook(1), work_dir=folder, **options).fit(data, max_epochs=1)
    return [it.get("train/grad_norm") for it in logged_rows(folder)]


@about("update")
def is_logged_before_clipping(kit: Kit, folder: Path) -> None:
    data = [np.array([it], "f4") for it in ([3, 4], [0.3, 0.4], [5, 12])]
    outputs = On(after_train_iter=lambda it: list(it.outputs))
    for at, hook in enumerate([outputs, On(before_update=lambda it: None)]):
        found = _norms(kit, folder / str(at), data, BackwardHook(clip_norm=1), hook, w=[0, 0])
        close(found, [5, 0.5, 13], "the norms")
    equal(outputs.seen, [["loss"]] * 3, "the outputs")
    equal(_norms(kit, folder / "values", rows(3), BackwardHook(clip_value=1)), [None])


@about("update")
def is_that_of_the_whole_update(kit: Kit, folder: Path) -> None:
    data = rows(1, 5, 1) + rows(9, size=3)
    close(_norms(kit, folder, data, BackwardHook(accumulate=2, clip_norm=1)), [3, 7], "the norms")


@about("update")
def leaves_out_a_skipped_update(kit: Kit, folder: Path) -> None:
    def overflow(trainer: BaseTrainer) -> None:
        trainer.map_gradients(lambda _, it: it * (np.inf if trainer.step == 1 else 1.0))

    hooks = BackwardHook(clip_norm=1, skip_nonfinite=True), On(before_update=overflow)
    history = dot_trainer(kit, *hooks).fit(rows(2, 9, 4), max_epochs=1)
    close(history["train/grad_norm"], [3], "the epoch's mean")


@about("update")
def gives_way_to_the_loss_functions_own(kit: Kit, folder: Path) -> None:
    def loss_fn(model: Any, batch: Any) -> Any:
        return {"loss": model(batch).mean(), "grad_norm": batch.mean() * 10}

    close(_norms(kit, folder, rows(2), BackwardHook(clip_norm=1), loss_fn=loss_fn), [20])


def _of_one_rank(kit: Kit, rank: int) -> float:
    trainer = dot_trainer(kit, BackwardHook(clip_norm=1))
    trainer.fit(rows(2.0 + 4 * rank), max_epochs=1)
    expect(trainer.metrics.samples() == 2, "The norm's row has been counted as samples.")
    return trainer.metrics.latest("train/grad_norm")


@about("update")
def covers_all_ranks(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _of_one_rank), [4, 4], "the norms")
