"""Hooks that freeze a layer, edit gradients or anneal a number, and requests that are not lost."""

from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, CheckpointPolicy, ConfigError, UpdateOptions
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    On,
    dot_trainer,
    ones,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook, CheckpointHook


@about("checkpoints")
def a_rollback_is_served_wherever_it_is_asked_for(kit: Kit, folder: Path) -> None:
    for stage in ("after_val_epoch", "after_checkpoint"):
        resumes = On(after_resume=lambda it: it.step)

        def ask(trainer: BaseTrainer, *_: Any, resumes: On = resumes) -> None:
            if trainer.step == 8 and not resumes.seen:
                trainer.request_rollback(8)

        hooks = On(None, **{stage: ask}), resumes, CheckpointHook(background=False)
        trainer = dot_trainer(kit, *hooks, work_dir=folder / stage)
        trainer.fit(ones(4), ones(1), max_epochs=2)
        equal((resumes.seen, trainer.step), ([4], 8), f"the rollback from {stage}")


@about("update")
def requests_and_settings_are_not_dropped(kit: Kit, folder: Path) -> None:
    keeps = On(after_init=lambda it: it.configure_checkpoints(CheckpointPolicy(keep=5)))
    trainer = dot_trainer(kit, keeps, work_dir=folder / "a")
    trainer.fit(ones(1), max_epochs=6)
    equal(trainer.checkpoint_steps(), [2, 3, 4, 5, 6])
    with raises(ConfigError, "Two hooks configure the checkpoints.*keep"):
        dot_trainer(kit, keeps, CheckpointHook(keep=2), work_dir=folder / "b")
    clips = On(after_init=lambda it: it.configure_update(UpdateOptions(clip_value=1.0)))
    both = dot_trainer(kit, BackwardHook(accumulate=2), clips)
    both.fit(rows(3, 5), max_epochs=1)
    close([both.step, w_of(both)], [1, -0.1], "one clipped update of two batches")
    for request in (trainer.request_stop, trainer.request_checkpoint):
        with raises(ConfigError, "only during a run", "save_weights"):
            request()
    late, last = On(after_run=lambda it: it.request_checkpoint()), On(100, after_run=w_of)
    with raises(ConfigError, "request_checkpoint", "save_weights"):
        dot_trainer(kit, late, last, work_dir=folder / "c").fit(ones(1), max_epochs=1)
    close(last.seen, [-0.1], "what a later hook's after_run has seen")
    tests = On(after_run=lambda it: it.evaluate(ones(1), name="test"))
    saves = On(after_val_epoch=lambda it: it.request_checkpoint())
    dot_trainer(kit, tests, saves, work_dir=folder / "d").fit(ones(1), ones(1), max_epochs=1)
    with raises(ConfigError, "mode", "'maximize'"):
        trainer.score_checkpoint("acc", "maximize", 0.5)


@about("update")
def a_step_fn_that_misses_accumulated_batches_is_told(kit: Kit, folder: Path) -> None:
    def fit(step_fn: Any) -> None:
        dot_trainer(kit, BackwardHook(accumulate=2), step_fn=step_fn).fit(ones(4), max_epochs=1)

    with raises(ConfigError, "accumulate.*trainer.batches"):
        fit(lambda it: it.batch.mean())
    fit(lambda it: float(len(it.batches)))
    fit(lambda it: it.update() and None)
