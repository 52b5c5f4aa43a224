"""Loggers and trackers: each step appears once, whatever happens to the run."""

from pathlib import Path

import numpy as np

from hookcore import Hook
from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import (
    On,
    dot_trainer,
    ones,
    rows,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.conformance._tracked import (
    needs,
    tensorboard_points,
)
from hookcore.conformance.scenarios.hook_contract.loggers import (
    check_steps,
    csv_points,
    events_of,
    jsonl_points,
)
from hookcore.hooks import (
    CheckpointHook,
    CsvLogHook,
    LogHook,
    RollbackHook,
    TensorboardLogHook,
)


def _roll_back(kit: Kit, folder: Path, *loggers: Hook) -> None:
    """The seventh batch is NaN, so the run goes back to step 4 and has one step fewer."""
    mark = On(after_train_iter=lambda it: it.log({"attempt": len(rollback.rollbacks) + 1}))
    rollback = RollbackHook()
    trainer = dot_trainer(kit, *loggers, rollback, CheckpointHook(4), mark, work_dir=folder)
    trainer.fit(ones(6) + rows(np.nan) + ones(3), max_epochs=1)


@about("checkpoints")
def files_have_each_step_once_after_a_rollback(kit: Kit, folder: Path) -> None:
    _roll_back(kit, folder, LogHook(1), CsvLogHook(1))
    check_steps(jsonl_points(folder), 9, 4)
    check_steps(csv_points(folder), 9, 4)
    equal([it for it in events_of(folder) if it[0] != "checkpoint"], [("rollback", 4, 7)], "events")


@about("checkpoints")
def tensorboard_has_each_step_once_after_a_rollback(kit: Kit, folder: Path) -> None:
    needs("tensorboard")
    _roll_back(kit, folder / "b", TensorboardLogHook(1))
    check_steps(tensorboard_points(folder / "b" / "tensorboard"), 9, 4)
