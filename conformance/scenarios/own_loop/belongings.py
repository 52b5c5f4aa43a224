"""What a run has written is not lost, displaced or leaked."""

import argparse
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from hookcore import BaseTrainer, CheckpointError, ConfigError, Hook
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    contents_of,
    crash_after,
    dot_trainer,
    logged_rows,
    mean_output,
    ones,
    pair_trainer,
    pair_values,
    rows,
    scores,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.conformance._tracked import needs
from hookcore.hooks import (
    CheckpointHook,
    CsvLogHook,
    EarlyStopHook,
    FingerprintHook,
    FreezeHook,
    LogHook,
    ModelEmaHook,
    ProbeDataHook,
    ProfilerHook,
    RollbackHook,
    SafetensorsHook,
    SwaHook,
)


@about("checkpoints")
def no_secret_is_stored_or_compared(kit: Kit, folder: Path) -> None:
    needs("fsspec")

    def fit(secret: str, limit: int, tokenizer: str = "gpt2") -> Any:
        config = argparse.Namespace(
            hf_token=secret,
            service={"apiKey": secret, "url": f"postgres://me:{secret}@db/x"},
            tokenizer=tokenizer,
            max_tokens=8,
            eos_token="</s>",
        )
        hook = CheckpointHook(remote=folder / "mirror")
        trainer = dot_trainer(kit, hook, work_dir=folder / "run", config=config)
        trainer.fit(ones(1), max_epochs=limit)
        return trainer.config

    fit("first-s3cret", 1)
    service = {"apiKey": "***", "url": "postgres://me:***@db/x"}
    plain = {"tokenizer": "gpt2", "max_tokens": 8, "eos_token": "</s>"}
    equal(fit("renewed-s3cret", 2), {"hf_token": "***", "service": service, **plain})
    with raises(CheckpointError, "^(?!.*s3cret).*tokenizer was 'gpt2' and is 'bert'"):
        fit("third-s3cret", 3, "bert")
    equal([name for name, it in contents_of(folder).items() if b"s3cret" in it], [], "the leaks")


@about("checkpoints")
def a_job_that_is_started_again_never_goes_back(kit: Kit, folder: Path) -> None:
    def first_step(work_dir: Path, resume: Any, job: int, attempt: int, limit: int) -> Any:
        hook = CheckpointHook(1, keep=None, monitor="val/score", mode="min")
        trainer = dot_trainer(kit, hook, scores(range(9)), work_dir=work_dir)
        launcher = {"SLURM_JOB_ID": str(job), "SLURM_RESTART_COUNT": str(attempt)}
        with patch.dict(os.environ, launcher):
            trainer.fit(ones(1), ones(1), max_epochs=limit, resume=resume)
        return trainer.resume_step or 0

    own = folder / "path" / "checkpoints" / "step-00000001"
    for name, resume, start in (("restart", "restart", 0), ("best", "best", 1), ("path", own, 1)):
        first_step(folder / name, "auto", 1, 0, 2)
        attempts = [(2, 0, 3), (2, 1, 4), (2, 2, 5), (2, 2, 6), (3, 3, 7)]  # two are by hand
        found = [first_step(folder / name, resume, *it) for it in attempts]
        equal(found, [start, 3, 4, start, start], f"the first steps with {name}")
    equal(len(list(folder.glob("restart/previous-*"))), 3, "the runs that were moved aside")
    equal([first_step(folder / "new", False, 4, at, 2 + at) for at in (0, 1)], [0, 2])


@about("checkpoints")
def another_run_overwrites_no_file(kit: Kit, folder: Path) -> None:
    def fit(lr: float, **options: Any) -> None:
        hooks = SwaHook(1, 1, max_batches=0), SafetensorsHook(1), CsvLogHook(1)
        named = On(after_run=lambda it: it.save_weights(folder / "mine.safetensors"))
        trainer = dot_trainer(kit, *hooks, named, lr=lr, work_dir=folder, config={"lr": lr})
        trainer.fit(ones(2), **{"max_epochs": 1, **options})

    def weights() -> set[bytes]:
        files = contents_of(folder).items()
        return {it for name, it in files if "checkpoints/" not in name and "safetensors" in name}

    fit(0.1)
    first = contents_of(folder)
    fit(0.5, resume="restart")
    equal(contents_of(folder / "previous-1"), first, "the first run")
    before = weights()
    fit(0.5, max_epochs=2)
    expect(before < weights(), "A longer run has overwritten a result.")
    before, config = weights(), (folder / "run-config.json").read_bytes()
    shutil.rmtree(folder / "checkpoints")
    fit(0.7)
    equal(len(before - weights()), 0, "the weights that a start from step 0 has overwritten")
    expect(config in contents_of(folder).values(), "It has overwritten the config.")


@about("checkpoints")
def only_a_given_keep_deletes_more(kit: Kit, folder: Path) -> None:
    def kept(limit: int, *hooks: Hook) -> list[int]:
        (trainer := dot_trainer(kit, *hooks, work_dir=folder)).fit(ones(1), max_epochs=limit)
        return trainer.checkpoint_steps()

    kept(4, CheckpointHook(keep=None))
    equal([kept(5), kept(6, CheckpointHook(1))], [[1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6]])
    equal([kept(7, CheckpointHook(keep=4)), kept(8)], [[4, 5, 6, 7], [5, 6, 7, 8]])
    equal(kept(9, CheckpointHook(keep=3)), [7, 8, 9])


@about("checkpoints")
def a_mirror_belongs_to_one_run(kit: Kit, folder: Path) -> None:
    needs("fsspec")
    mirror = folder / "mirror"

    def fit(name: str, value: float, limit: int, remote: Any = mirror, **options: Any) -> float:
        trainer = dot_trainer(kit, CheckpointHook(remote=remote), work_dir=folder / name)
        trainer.fit(rows(value), max_epochs=limit, **options)
        return w_of(trainer)

    fit("a", 1, 3)
    fit("b", 1, 1, remote=None)
    before = contents_of(mirror)
    for name, resume in (("b", "auto"), ("b", "restart"), ("c", folder / "a")):
        with raises(CheckpointError, "belongs to another run"):
            fit(name, 1, 9, resume=resume)
    with raises(CheckpointError, "training data"):
        fit("d", 2, 9)
    equal(contents_of(mirror), before, "the mirror")
    close(fit("d", 2, 1, remote=folder / "own"), -0.2, "a run where nothing fetched has stayed")
    fit("e", 3, 1, resume="restart")
    close(fit("a", 3, 2), -0.6, "the restarted run, on the machine that has the old one")
    expect((folder / "a/previous-1/checkpoints/step-00000003").exists(), "The old one is gone.")


@about("checkpoints")
def a_hook_with_nowhere_to_write_is_refused(kit: Kit, folder: Path) -> None:
    makers: list[Callable[[], Hook]] = [CheckpointHook, SafetensorsHook, CsvLogHook]
    makers += [FingerprintHook, ProbeDataHook, ProfilerHook]
    for hook in (make() for make in makers):
        trainer = dot_trainer(kit, hook)
        with raises(ConfigError, hook.name, "work_dir"):
            trainer.fit(ones(1), max_epochs=1)
        equal(trainer.step, 0)
    dot_trainer(kit, CsvLogHook(path=folder / "own.csv")).fit(ones(1), max_epochs=1)


@about("checkpoints")
def nothing_stands_in_for_a_damaged_best(kit: Kit, folder: Path) -> None:
    hook = CheckpointHook(keep=None, monitor="val/score", mode="min")
    dot_trainer(kit, hook, scores([2, 1, 3]), work_dir=folder).fit(ones(1), ones(1), max_epochs=3)
    for name in ("state.json", "manifest.json"):
        os.truncate(folder / "checkpoints" / "step-00000002" / name, 10)
        with raises(CheckpointError, "00000002 is damaged", "next best is .*step-00000001"):
            dot_trainer(kit).load_weights(folder, best=True)


@about("checkpoints")
def an_edit_of_one_frozen_number_is_saved(kit: Kit, folder: Path) -> None:
    def build(*hooks: Hook) -> BaseTrainer:
        model = kit.group(a=kit.dot([0.0]), b=kit.dot([1.0] * 200))
        listed = [FreezeHook("b"), CheckpointHook(save_frozen=False), *hooks]
        optimizer = kit.optimizer(model, "sgd", 0.1)
        loss_fn = lambda model, batch: mean_output(model.a, batch)  # noqa: E731
        return kit.trainer(model, optimizer, loss_fn, hooks=listed, work_dir=folder)

    def edit(trainer: BaseTrainer) -> None:
        weight = trainer.model.b.w
        (weight.detach() if hasattr(weight, "detach") else weight)[7] = 7.0

    build(at_step(1, edit)).fit(ones(2), max_epochs=1)
    (trainer := build()).fit(ones(2), max_epochs=2)
    equal(trainer.get_weights()["b.w"][6:9], np.array([1, 7, 1], "f4"))


def _once(step: int, action: Callable[[BaseTrainer], Any]) -> On:
    done: list[Any] = []

    def act(trainer: BaseTrainer) -> None:
        if not done:
            done.append(action(trainer))

    return at_step(step, act)


@about("checkpoints")
def a_rollback_goes_back_past_a_thaw(kit: Kit, folder: Path) -> None:
    for name, pauses in (("unbroken", False), ("paused", True)):
        back = _once(7, lambda it: it.request_rollback(5))
        pause = _once(6, lambda it: it.request_stop(pause=True)) if pauses else On()
        for _ in range(1 + pauses):
            ema = ModelEmaHook(0.5)
            hooks = FreezeHook("a", until=5), CheckpointHook(4, save_frozen=False), ema, back, pause
            (trainer := pair_trainer(kit, *hooks, work_dir=folder / name)).fit(
                ones(8), max_epochs=1
            )
        close(pair_values(trainer), [-0.3, -0.8], name)
        average = (-0.1 / 4 - 0.2 / 2 - 0.3) / 2
        close(trainer.to_numpy(ema.weights())["a.w"], [average], f"the average, {name}")


@about("checkpoints")
def the_best_weights_may_be_from_before_a_thaw(kit: Kit, folder: Path) -> None:
    def fit(*more: Hook) -> list[float]:
        hooks = FreezeHook("a", until=2), CheckpointHook(save_frozen=False), scores([2, 1, 3, 4])
        best = EarlyStopHook("val/score", "min", patience=9, restore_best=True)
        trainer = pair_trainer(kit, *hooks, best, *more, work_dir=folder)
        trainer.fit(ones(1), ones(1), max_epochs=4)
        return pair_values(trainer)

    with raises(Crash):
        fit(crash_after(3))
    close(fit(), [0.0, -0.2])


@about("checkpoints")
def a_pause_does_not_move_a_rollback(kit: Kit, folder: Path) -> None:
    data = rows(*[1.0] * 7, np.nan, 1.0, 1.0)
    for keep, step in ((3, 6), (1, 6), (1, 8)):
        pause = _once(step, lambda it: it.request_stop(pause=True))
        for call in range(2):
            hooks = RollbackHook(lr_factor=0.5), CheckpointHook(4, keep=keep), pause
            trainer = dot_trainer(kit, *hooks, work_dir=folder / f"{keep}-{step}")
            trainer.fit(data, max_epochs=1)
            equal(trainer.is_paused, call == 0, "whether it has paused")
        close([trainer.step, w_of(trainer)], [9, -0.4 - 5 * 0.05])


@about("checkpoints")
def thousands_of_iterations_can_be_left_out(kit: Kit, folder: Path) -> None:
    skips = On(before_run=lambda it: [it.exclude_iteration(0, at) for at in range(1, 1501)])
    (trainer := dot_trainer(kit, skips)).fit(rows(*range(1502)), max_epochs=1)
    close([trainer.step, w_of(trainer)], [2, -150.1])


@about("checkpoints")
def a_wrong_step_in_the_log_does_not_double_rows(kit: Kit, folder: Path) -> None:
    for wrong, instead in ((12, 2), (5, 50)):
        work_dir = folder / str(wrong)
        with raises(Crash):
            hooks = LogHook(1), CheckpointHook(8), crash_after(12)
            dot_trainer(kit, *hooks, work_dir=work_dir).fit(ones(14), max_epochs=1)
        log = work_dir / "metrics.jsonl"
        log.write_text(log.read_text().replace(f'"step": {wrong},', f'"step": {instead},'))
        dot_trainer(kit, LogHook(1), work_dir=work_dir).fit(ones(14), max_epochs=1)
        steps = [it["step"] for it in logged_rows(work_dir)]
        equal(steps, [50 if instead == 50 and it == wrong else it for it in range(1, 15)])
