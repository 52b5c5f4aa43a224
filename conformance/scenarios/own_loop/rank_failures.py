"""Trouble on one rank never hangs the other."""

import os
import signal
import threading
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, CheckpointError, Hook, NonFiniteError, Preempted
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    On,
    at_step,
    crash,
    dot_trainer,
    kill,
    mlp_trainer,
    rows,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import ends_ranks, on_ranks
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook, CheckpointHook, RollbackHook


def _own(rank: int, count: int) -> list[Any]:
    """Gradients of 0 and 2, whose mean over the ranks is 1."""
    return rows(*[2.0 * rank] * count)


def _nan(kit: Kit, rank: int, folder: Path) -> Any:
    data = _own(rank, 4)
    data[1] = data[1] * (np.nan if rank else 1)
    with raises(NonFiniteError, "at step 2"):
        dot_trainer(kit).fit(data, max_epochs=1)
    by_hand = On(before_update=lambda it: rank and it.step == 1 and it.skip_update())
    results = []
    for index, hook in enumerate([BackwardHook(skip_nonfinite=True), by_hand, RollbackHook()]):
        trainer = dot_trainer(kit, hook, work_dir=folder / str(index))
        trainer.fit(data, max_epochs=1)
        results.append([trainer.updates, w_of(trainer)])
    return results


@about("update")
def a_nan(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _nan, folder), [[[3, -0.3]] * 3] * 2, "the updates and w")


def _fail_to_write(kit: Kit, rank: int, folder: Path) -> Any:
    def block(trainer: BaseTrainer) -> None:
        # A folder where rank 1's file of the second save belongs.
        (folder / "checkpoints" / ".partial-00000004-2" / "rank-00001.json").mkdir(parents=True)

    trainer = dot_trainer(
        kit, CheckpointHook(2), at_step(4, block) if rank else On(), work_dir=folder
    )
    with raises(CheckpointError, "step 4"):
        trainer.fit(_own(rank, 8), max_epochs=1)
    trainer.barrier()
    writers = [it for it in threading.enumerate() if it.name == "hookcore-checkpoint"]
    return sorted(os.listdir(folder / "checkpoints")), len(writers)


@about("checkpoints")
def a_failed_write(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _fail_to_write, folder), [(["step-00000002"], 0)] * 2, "what is left")


def _run(kit: Kit, rank: int, folder: Path, trouble: str | None = None) -> Any:
    def terminate(trainer: Any) -> None:
        signal.raise_signal(signal.SIGTERM)

    troubles: dict[str | None, tuple[int, Any, str]] = {
        "SIGTERM": (1, terminate, "before_train_iter"),
        "SIGTERM in evaluation": (3, terminate, "before_val_iter"),
        "SIGKILL": (5, kill, "after_train_iter"),
        "exception": (7, crash, "after_train_iter"),
    }
    hook: Hook = at_step(*troubles[trouble]) if rank and trouble else On()
    hooks = BackwardHook(accumulate=2), CheckpointHook(4, background=False), hook
    trainer = mlp_trainer(kit, *hooks, dropout=0.3, work_dir=folder)
    data = ArrayLoader(samples(24), 2, shuffle=True)
    history = trainer.fit(data, ArrayLoader(samples(4), 2), max_epochs=3)
    return trainer.resume_step, history, trainer.get_weights()


def _preempted_in_evaluation(kit: Kit, rank: int, folder: Path) -> None:
    with raises(Preempted):
        _run(kit, rank, folder, "SIGTERM in evaluation")


@about("update")
def signals_a_kill_and_an_exception(kit: Kit, folder: Path) -> None:
    """One run that meets each in turn, on rank 1 alone, and still ends as the unbroken run."""
    unbroken = on_ranks(kit, _run, folder / "unbroken")[0]
    saved = folder / "broken" / "checkpoints"
    ends_ranks(kit, 143, _run, saved.parent, "SIGTERM")
    equal(max(saved.glob("step-*")).name, "step-00000002", "the newest checkpoint")
    on_ranks(kit, _preempted_in_evaluation, saved.parent)
    equal(max(saved.glob("step-*")).name, "step-00000003", "the newest checkpoint")
    for trouble in ("SIGKILL", "exception"):
        ends_ranks(kit, None, _run, saved.parent, trouble)
    equal(on_ranks(kit, _run, saved.parent), [(4, *unbroken[1:])] * 2, "the resumed run")
