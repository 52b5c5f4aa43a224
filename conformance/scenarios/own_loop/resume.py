"""A resumed run equals the unbroken run."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, Hook
from hookcore._run.run import run_of
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash,
    dot_trainer,
    mean_output,
    mlp_trainer,
    ones,
    rows,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.resume import crash_and_resume
from hookcore.hooks import (
    CheckpointHook,
    LrHook,
)


@about("checkpoints")
def an_epochs_end_happens_once(kit: Kit, folder: Path) -> None:
    for every, stage in ((4, "after_train_epoch"), ("1 epoch", "before_train_epoch")):
        ends = On(after_epoch=lambda trainer: (trainer.mode, trainer.step))
        options: dict[str, Any] = {"work_dir": folder / stage}
        with raises(Crash):
            hooks = CheckpointHook(every), at_step(4, crash, stage), ends
            dot_trainer(kit, *hooks, **options).fit(ones(4), ones(1), max_epochs=2)
        trainer = dot_trainer(kit, CheckpointHook(every), ends, **options)
        trainer.fit(ones(4), ones(1), max_epochs=2)
        equal(ends.seen, [("train", 4), ("val", 4), ("train", 8), ("val", 8)], "the epochs' ends")
        close([trainer.resume_step, w_of(trainer)], [4, -0.8])


@about("schedule")
def a_native_scheduler_goes_on(kit: Kit, folder: Path) -> None:
    rates = On(after_train_iter=lambda trainer: trainer.lr)

    def build(*more: Hook) -> BaseTrainer:
        model = kit.dot([0.0])
        optimizer = kit.optimizer(model, "sgd", 0.1)
        lr = LrHook(scheduler=kit.halving_scheduler(optimizer, 0.1), by="epoch", warmup=6)
        hooks = [CheckpointHook(priority=0), lr, rates, *more]
        return kit.trainer(model, optimizer, mean_output, hooks=hooks, work_dir=folder)

    trainer = crash_and_resume(build, lambda it: it.fit(ones(2), max_epochs=4), 4)
    wanted = [0.1 / 6, 0.2 / 6, 0.15 / 6, 0.2 / 6, 0.125 / 6, 0.025, 0.0125, 0.0125]
    close([*rates.seen, -w_of(trainer)], [*wanted, sum(wanted)], "the rates and their sum")


def _noisy_step(generator: np.random.Generator, trainer: BaseTrainer) -> Any:
    return trainer.update(batches=rows(generator.random()))


@about("checkpoints", "update")
def a_step_that_has_a_generator_of_its_own_goes_on(kit: Kit, folder: Path) -> None:
    def build(*more: Hook) -> BaseTrainer:
        step_fn = partial(_noisy_step, np.random.default_rng(0))
        return dot_trainer(kit, CheckpointHook(2), *more, step_fn=step_fn, work_dir=folder)

    trainer = crash_and_resume(build, lambda it: it.fit(ones(6), max_epochs=1), 3)
    close(w_of(trainer), -0.1 * np.random.default_rng(0).random(6).sum())


@about("checkpoints", "update")
def an_annealed_dropout_comes_back_in_mid_epoch(kit: Kit, folder: Path) -> None:
    def dropout(trainer: BaseTrainer) -> tuple[Any, str]:
        layers = run_of(trainer).state.engine.weights.layers().values()
        layer = next(it for it in layers if "Dropout" in type(it).__name__)
        return layer, "rate" if hasattr(layer, "rate") else "p"

    hook = On(
        before_train_epoch=lambda it: setattr(*dropout(it), getattr(*dropout(it)) / 2),
        after_train_iter=lambda it: getattr(*dropout(it)),
    )

    def build(*more: Hook) -> BaseTrainer:
        return mlp_trainer(kit, CheckpointHook(3), hook, *more, dropout=0.5, work_dir=folder)

    crash_and_resume(build, lambda it: it.fit(ArrayLoader(samples(16), 8), max_epochs=3), 3)
    equal([it for it in hook.seen if it][-3:], [0.125, 0.0625, 0.0625], "the rates of dropout")
