"""Functions as hooks, short evaluations, time limits, freezing, and written predictions."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader
from hookcore.conformance._expect import close, equal, warns
from hookcore.conformance._fixtures import (
    Stream,
    dot_trainer,
    ones,
    pair_trainer,
    pair_values,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.everyday import WRITTEN, write
from hookcore.hooks import (
    CheckpointHook,
    EvalHook,
    FreezeHook,
    RollbackHook,
)


@about("checkpoints")
def the_start_can_be_the_best_checkpoint(kit: Kit, folder: Path) -> None:
    hooks = EvalHook(1, at_start=True), CheckpointHook(1, keep=1, monitor="val/loss", mode="max")
    trainer = dot_trainer(kit, *hooks, w=[1.0], work_dir=folder)
    trainer.fit(ones(3), ones(1), max_epochs=1)
    trainer.load_weights(folder, best=True)
    close([*trainer.checkpoint_steps(), w_of(trainer)], [0, 3, 1.0], "the steps and the best w")


def _short_evaluations(kit: Kit, rank: int, max_batches: int) -> Any:
    trainer = dot_trainer(kit, EvalHook(2, max_batches=max_batches), w=[1.0])
    values = rows(1, 2, 6, 100, 100)
    sets = {"list": values, "arrays": ArrayLoader(np.concatenate(values), 1)}
    history = trainer.fit(
        ArrayLoader(np.zeros((6, 1)), 2 // trainer.world_size), sets, max_epochs=1
    )
    return [*history["list/loss"], *history["arrays/loss"], trainer.evaluate(values)["val/loss"]]


@about("update")
def max_batches_shortens_every_evaluation_of_fit(kit: Kit, folder: Path) -> None:
    def fit(max_batches: int, epochs: int) -> Any:
        trainer = dot_trainer(kit, EvalHook(max_batches=max_batches), w=[1.0], work_dir=folder)
        return trainer.fit(rows(0), Stream(rows(1, 3, 8)), max_epochs=epochs)["val/loss"]

    close(fit(2, 2), [2, 2], "a stream's losses")
    with warns("max_batches was 2 and is 9"):
        close(fit(9, 3), [2, 2, 4], "a stream's losses")
    close(_short_evaluations(kit, 0, 3), [3, 3, 3, 3, 41.8], "the losses")


@about("update")
def max_batches_counts_over_all_ranks(kit: Kit, folder: Path) -> None:
    for max_batches, mean in ((3, 3), (1, 1)):
        close(on_ranks(kit, _short_evaluations, max_batches), [[mean] * 4 + [41.8]] * 2)


@about("checkpoints")
def a_rollback_freezes_again(kit: Kit, folder: Path) -> None:
    hooks = FreezeHook("a", 3), CheckpointHook(2), RollbackHook()
    trainer = pair_trainer(kit, *hooks, work_dir=folder)
    trainer.fit(rows(1, 1, 1, np.nan, 1, 1), max_epochs=1)
    close(pair_values(trainer), [-0.2, -0.5], "a and b")


@about("data")
def ranks_write_one_ordered_set_of_predictions(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, write, folder), [WRITTEN] * 2, "what each rank finds")
