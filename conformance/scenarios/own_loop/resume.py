"""A resumed run equals the unbroken run."""

from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, Hook
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash,
    dot_trainer,
    mean_output,
    ones,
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
