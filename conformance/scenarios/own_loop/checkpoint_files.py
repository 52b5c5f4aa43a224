"""Which checkpoints are kept and chosen, what a write may not do, and weights alone."""

import errno
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, CheckpointError, Hook, NonFiniteError
from hookcore._run.run import run_of
from hookcore.conformance._expect import close, equal, expect, raises, warns
from hookcore.conformance._fixtures import On, at_step, dot_trainer, ones, rows, scores, w_of
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.hooks import CheckpointHook, EvalHook, ModelEmaHook


class Keeps(Hook):
    """Hands over its state itself, not a copy."""

    def __init__(self, state: Any) -> None:
        super().__init__(name="Keeper")
        self.state = state

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        self.state = state


def saved_at(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step:08d}"


def listed(folder: Path) -> list[str]:
    return sorted(os.listdir(folder / "checkpoints"))


def _before_writing(trainer: BaseTrainer, step: int, action: Callable[[], Any]) -> None:
    """Run `action` on the writing thread, before the weights of `step` are written."""
    writer: Any = run_of(trainer).state.engine.writer
    snapshot = writer.snapshot

    def intercepted(folder: Path, stem: str, tensors: Any, *, shared: bool) -> Any:
        pending = snapshot(folder, stem, tensors, shared=shared)
        if (stem, trainer.step) == ("model", step):
            write = pending.write
            pending.write = lambda: (action(), write())
        return pending

    writer.snapshot = intercepted


@about("checkpoints")
def the_newest_and_the_best_are_kept_and_nan_is_never_best(kit: Kit, folder: Path) -> None:
    def fit(values: list[float], **options: Any) -> BaseTrainer:
        hook = CheckpointHook(2, keep=1, monitor="val/score", mode="max", keep_best=2)
        trainer = dot_trainer(kit, hook, EvalHook(1), scores(values), work_dir=folder)
        trainer.fit(ones(9), ones(1), max_iters=len(values), **options)
        return trainer

    # Steps 3 and 5 are saved only for their scores, and step 6 loses the tie.
    trainer = fit([math.nan, math.inf, 0.9, 0.1, 0.5, 0.5])
    equal(listed(folder), [saved_at(folder, it).name for it in (3, 5, 6)], "the folder")
    equal(trainer.checkpoint_steps(), [3, 5, 6], "the steps")

    trainer = fit([0.0] * 4, resume="best")
    equal(trainer.resume_step, 3, "the best step")
    close(w_of(trainer), -0.4, "w")
    left = ["superseded-step-00000005", "superseded-step-00000006"]
    equal(listed(folder), ["step-00000003", "step-00000004", *left], "the folder")


@about("checkpoints")
def resume_takes_a_path_or_false_and_a_run_can_move(kit: Kit, folder: Path) -> None:
    first, moved = folder / "first", folder / "moved"
    dot_trainer(kit, CheckpointHook(1), work_dir=first).fit(ones(9), max_iters=2, resume=False)
    first.rename(moved)
    trainer = dot_trainer(kit, CheckpointHook(1), work_dir=moved)
    with raises(CheckpointError, "already holds a run, at step 2"):
        trainer.fit(ones(9), max_iters=3, resume=False)
    with raises(CheckpointError, "none has a score"):
        trainer.fit(ones(9), max_iters=3, resume="best")
    with raises(CheckpointError, "does not exist"):
        trainer.fit(ones(9), max_iters=3, resume=first)
    trainer.fit(ones(9), max_iters=3)
    equal(trainer.resume_step, 2, "the step of the moved run")

    branch = dot_trainer(kit)
    for path, step in ((saved_at(moved, 1), 1), (str(moved), 3)):
        branch.fit(ones(9), max_iters=4, resume=path)
        equal(branch.resume_step, step, "the step")
        close(w_of(branch), -0.4, "w")
    equal(trainer.checkpoint_steps(), [1, 2, 3], "the steps of the run that was only read")


@about("checkpoints")
def a_failed_background_write_is_raised_and_keeps_the_one_before(kit: Kit, folder: Path) -> None:
    def full_disk() -> None:
        raise OSError(errno.ENOSPC, "No space left on device")

    for failing in (2, 4):  # the last write has no later boundary
        trainer = dot_trainer(kit, CheckpointHook(1, keep=1), work_dir=folder)
        _before_writing(trainer, failing, full_disk)
        with raises(CheckpointError, f"step {failing}", "No space left"):
            trainer.fit(ones(9), max_iters=4)
        expect(trainer.step <= failing + 1, f"Training went on to step {trainer.step}.")
        equal(listed(folder), [saved_at(folder, failing - 1).name], "the folder")
    equal(trainer.resume_step, 1, "the step after the first failure")


@about("checkpoints")
def training_goes_on_during_a_write_and_cannot_change_it(kit: Kit, folder: Path) -> None:
    def build(*hooks: Any, **options: Any) -> tuple[BaseTrainer, Keeps]:
        def add(trainer: BaseTrainer) -> None:
            tally.state["array"] += 1
            tally.state["list"].append(trainer.step)

        model, tally = kit.dot([0.0]), Keeps({"array": np.zeros(1), "list": []})
        hooks = (On(after_train_iter=add), *hooks)
        optimizer = kit.optimizer(model, "momentum", 0.1)
        trainer = kit.trainer(model, optimizer, lambda m, x: m(x).mean(), hooks=hooks, **options)
        trainer.register_state("tally", tally)
        return trainer, tally

    went_on = threading.Event()
    threads = On(after_checkpoint=lambda _, path: (threading.get_ident(), path.exists()))
    save, release = at_step(1, BaseTrainer.request_checkpoint), at_step(3, lambda _: went_on.set())
    first, tally = build(save, release, threads, work_dir=folder)
    _before_writing(first, 1, lambda: expect(went_on.wait(60), "The write stalled training."))
    first.fit(ones(9), max_iters=4)
    equal(threads.seen, [(threading.get_ident(), True)] * 2, "after_checkpoint")

    second, again = build()
    second.fit(ones(9), max_iters=4, resume=saved_at(folder, 1))
    equal([second.get_weights(), again.state], [first.get_weights(), tally.state], "the end")


@about("checkpoints")
def a_diverged_run_never_displaces_a_good_checkpoint(kit: Kit, folder: Path) -> None:
    # First the loss is NaN; then it is finite, and its update overflows the weights.
    for name, batches in {"loss": rows(1, math.nan, 1), "weights": rows(1e-30, 3e38, 1)}.items():
        trainer = dot_trainer(kit, CheckpointHook(1, keep=1), lr=10.0, work_dir=folder / name)
        with raises(NonFiniteError, "step 2"):
            trainer.fit(batches, max_epochs=1)
        equal(listed(folder / name), ["step-00000001"], f"the folder after bad {name}")


@about("checkpoints")
def the_framework_alone_reads_the_weights(kit: Kit, folder: Path) -> None:
    model = kit.group(a=kit.dot([1.0, 2.0]), b=kit.dot([3.0]))
    optimizer = kit.optimizer(model, "sgd", 0.1)
    trainer = kit.trainer(model, optimizer, lambda m, x: (m.a(x) + m.b(x)).mean(), work_dir=folder)
    trainer.fit(ones(2), max_epochs=1)
    found = {name: np.asarray(it) for name, it in kit.read_weights(saved_at(folder, 2)).items()}
    equal(found, trainer.get_weights(), "the weights")
    equal(sorted(found), ["a.w", "b.w"], "their names")


@about("checkpoints")
def load_weights_takes_the_weights_and_nothing_else(kit: Kit, folder: Path) -> None:
    run, file = folder / "run", folder / "weights.safetensors"
    source = dot_trainer(kit, ModelEmaHook(0.5), CheckpointHook(1), work_dir=run)
    source.fit(ones(2), max_epochs=1)
    source.save_weights(file)
    trainer = dot_trainer(kit)
    for path, ema, w in ((run, True, -0.125), (saved_at(run, 1), False, -0.1), (file, False, -0.2)):
        trainer.load_weights(path, ema=ema)
        close(w_of(trainer), w, f"w from {path.name}")
    trainer.fit(ones(1), max_epochs=1)
    equal((trainer.resume_step, trainer.step), (None, 1), "the steps")
    close(w_of(trainer), -0.3, "w")

    def headed(body: float, *head: float) -> BaseTrainer:
        return kit.trainer(kit.group(body=kit.dot([body]), head=kit.dot(head)), None, None)

    headed(1.0, 2.0).save_weights(file)
    trainer = headed(0.0, 0.0, 0.0)
    with raises(CheckpointError, "another model", "head.w", "strict=False"):
        trainer.load_weights(file)
    close(trainer.get_weights(), {"body.w": [0], "head.w": [0, 0]}, "the untouched weights")
    with warns("head.w"):
        trainer.load_weights(file, strict=False)
    close(trainer.get_weights(), {"body.w": [1], "head.w": [0, 0]}, "the weights")
    file.write_bytes(file.read_bytes()[:-1])
    with raises(CheckpointError, "cannot be read as safetensors"):
        trainer.load_weights(file)
