"""Runs that leave no trace: a dry run, a range test of the rate, and the replay of a step."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hookcore._checkpoint.codec import read_plain
from hookcore._checkpoint.lock import locked
from hookcore._checkpoint.on_main import on_main
from hookcore._checkpoint.run_folder import TRIAL_PREFIX, RunFolder, remove_abandoned_trials
from hookcore._contracts.errors import CheckpointError, ConfigError, NonFiniteError
from hookcore._data.feed import Feed
from hookcore._data.sources import PerRank, source_for
from hookcore._hook.base import Hook
from hookcore._hook.monitor import MonitorHook
from hookcore._hook.view import TrainerView
from hookcore._run import passes
from hookcore._run.boundary import Boundary
from hookcore._run.lr_range import LrRange
from hookcore._run.run import Run, run_of
from hookcore._run.session import Session
from hookcore._run.training import Training
from hookcore._state.data import sets_in
from hookcore._state.memento import data_kept_as_it_is, kept_as_it_is

_DRY_ITERATIONS = 2


@contextmanager
def _trial(
    trainer: TrainerView,
    *,
    inside: Path | None = None,
    without: Callable[[Hook], bool] | None = None,
    stages: tuple[str, ...] = (),
) -> Iterator[Run]:
    """Hooks get a folder that is then removed. Those that only report do not run at all."""
    run, real = run_of(trainer), trainer.work_dir
    if trainer.task is not None:
        raise ConfigError(
            f"dry_run, find_lr and replay cannot start while the trainer is in {trainer.task}."
        )
    made = [it for it in (inside, *inside.parents) if not it.exists()] if inside else []

    lock = ExitStack()

    def make_folder() -> Path:
        try:
            if inside is not None:
                inside.mkdir(parents=True, exist_ok=True)
                remove_abandoned_trials(inside)
            held = Path(tempfile.mkdtemp(prefix=TRIAL_PREFIX, dir=inside))
            lock.enter_context(locked(held))
            (held / "run").mkdir()
            return held / "run"
        except OSError as error:
            raise ConfigError(f"Cannot write to the work_dir {inside}: {error}") from error

    folder = on_main(run.state.engine.ranks, make_folder)
    trainer.work_dir, run.state.phase.is_trial = folder if real or inside else None, True
    try:
        with run.hooks.muted(lambda it: it.skips_trials or bool(without and without(it)), stages):
            yield run._replace(work_dir=folder if stages == () else None)
        trainer.barrier()
    finally:
        trainer.work_dir, run.state.phase.is_trial = real, False
        if trainer.is_main:
            lock.close()
            shutil.rmtree(folder.parent, ignore_errors=True)
            with suppress(OSError):
                for empty in made:
                    empty.rmdir()


@contextmanager
def _as_before(run: Run, *data: Any) -> Iterator[None]:
    with kept_as_it_is(run.state, run.registry), data_kept_as_it_is(list(data), run.state.engine):
        yield


def dry_run(trainer: TrainerView, train_data: Any, val_data: Any) -> dict[str, float]:
    sets = sets_in(val_data)
    with (
        _trial(trainer, inside=trainer.work_dir) as run,
        _as_before(run, train_data, *sets.values()),
    ):
        state, options = run.state, run.state.optimizers.options
        state.checkpoint_policy = state.checkpoint_policy._replace(remote=None)
        with closing(
            Feed(train_data, options.accumulate, state.engine, options.global_batch)
        ) as feed:
            short = PerRank([it for _ in range(_DRY_ITERATIONS) for it in feed.fetch()])
        for name, data in sets.items():
            with closing(source_for(data, "val_data", state.engine, training=False)) as source:
                sets[name] = PerRank(list(islice(source.open(0), _DRY_ITERATIONS)))
        for resume in (False, "auto"):  # the second time only loads what the first has saved
            training = Training(run, 1, None)
            state.data.take(train_data, val_data, None)
            training.read_from(short)
            evaluate, session = passes.validation(run, sets or None), Session(run)
            with session.open(resume):
                training.loop(Boundary(state, session, evaluate))
        return {name: values[-1] for name, values in state.progress.history.items()}


def find_lr(trainer: TrainerView, train_data: Any, lrs: list[float]) -> LrRange:
    def steers(hook: Hook) -> bool:
        return isinstance(hook, MonitorHook) or hook.owns == "the learning rate"

    with _trial(trainer, without=steers, stages=("after_run",)) as run, _as_before(run, train_data):
        state, result = run.state, LrRange()
        training = Training(run, None, len(lrs))
        state.data.take(train_data, None, None)
        training.read_from(train_data)
        with Session(run, save=lambda: None).open(False):
            rates, update = state.optimizers.main_rates(), run.updater.function()
            for lr in lrs:
                while not (batches := state.progress.in_epoch and training.next_batches()):
                    if state.progress.in_epoch:
                        training.end_epoch()
                    training.begin_epoch()
                training.begin_iter(batches)
                rates.force(lr)
                try:
                    training.end_iter(update(state.phase.batches))
                    loss = state.metrics.latest("train/loss")
                except NonFiniteError:
                    loss = math.nan
                if not result.add(lr, loss):
                    break
            state.requests.drop()
        return result


def replay(
    trainer: TrainerView, train_data: Any, step: int, val_data: Any, limits: list[int | None]
) -> list[Any]:
    state = run_of(trainer).state
    checkpoint = _checkpoint_before(step, trainer)
    saved = read_plain(checkpoint, "state")[0]["progress"].get("limits") if checkpoint else None
    if not any(limits):  # a schedule depends on them
        limits = saved or [trainer.max_epochs, trainer.max_iters]
    if val_data is None:
        val_data = trainer.val_data
    with ExitStack() as undo, _trial(trainer, stages=("after_run",)) as run:
        training, progress = Training(run, *limits), state.progress
        state.data.take(train_data, val_data, None)
        training.read_from(train_data)
        evaluate, session = passes.validation(run, val_data), Session(run, save=lambda: None)
        with session.open(checkpoint or False):
            boundary = Boundary(state, session, evaluate or _instead_of_evaluating(trainer))
            if not training.loop(boundary, until=step):
                raise ConfigError(f"The run ends at step {progress.step}, before step {step}.")
            batches = list(map(state.engine.tensors.to_device, state.phase.batches))
            undo.callback(state.random.set, state.random.get())
            if state.evaluation_weights():  # a schedule-free optimizer would put those in
                undo.callback(state.engine.weights.load, state.weights.copy())
    return batches


def _checkpoint_before(step: int, trainer: TrainerView) -> Path | None:
    """None to start from the model as it has been built."""
    state = run_of(trainer).state
    if trainer.broadcast(any(it < step for it in trainer.checkpoint_steps())):
        policy = state.checkpoint_policy._replace(remote=None)
        return RunFolder(trainer.work_dir, state.engine.ranks, policy).newest_before(
            step, is_rollback=False
        )
    if trainer.step:
        raise CheckpointError(
            f"There is no checkpoint from before step {step}. Build the model and the trainer "
            "again with the run's seeds, and replay starts from step 0."
        )
    return None


def _instead_of_evaluating(trainer: TrainerView) -> Callable[[], None]:
    def refuse() -> None:
        monitors = [it for it in trainer.hooks if isinstance(it, MonitorHook) and it.monitor]
        for hook in (it for it in monitors if it.owns != "the checkpoints"):  # that only saves
            name, metrics = str(hook.monitor), trainer.metrics
            if name.startswith("val/") or (
                name in metrics and run_of(trainer).state.metrics.series(name).mode == "val"
            ):
                raise ConfigError(
                    f"{hook.name} follows the evaluation at step {trainer.step}, so the replay "
                    "needs it too. Pass val_data."
                )

    return refuse
