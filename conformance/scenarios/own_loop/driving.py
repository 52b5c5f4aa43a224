"""Hooks in a loop that the user keeps, through `trainer.drive`."""

import signal
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, ConfigError, Hook, Preempted, UnsupportedError
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    Saves,
    at_step,
    crash,
    dot_trainer,
    logged_rows,
    mean_output,
    ones,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._replay import Diary, KeepEveryBoundary, seed_by_hand
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook, CheckpointHook, EvalHook, LogHook, LrHook, RollbackHook

Step = Callable[[BaseTrainer], float]


def _descend(trainer: BaseTrainer, direction: Callable[[float], float] = float) -> float:
    """Step a `dot` model along `direction(gradient)`, outside the trainer. Return the loss."""
    gradient, w = float(np.mean(trainer.to_numpy(trainer.batch))), w_of(trainer)
    trainer.set_weights({"w": np.array([w - (trainer.lr or 0) * direction(gradient)], np.float32)})
    return w * gradient


def _reading(
    trainer: BaseTrainer, data: Any, val_data: Any = None, step: Step = _descend, **limits: Any
) -> None:
    with trainer.drive(val_data, train_data=data, **limits) as run:
        while run.begin_epoch():
            while run.next_iter():
                run.end_iter(step(trainer))
            run.end_epoch()


def _with_own_data(
    trainer: BaseTrainer, data: Any, val_data: Any = None, step: Step = _descend, **limits: Any
) -> None:
    with trainer.drive(val_data, iters_per_epoch=len(data), **limits) as run:
        while run.begin_epoch():
            for batch in data[run.finished_iters :]:
                run.begin_iter(batch)
                if not run.end_iter(step(trainer)):
                    break
            run.end_epoch()


@about("update")
def hooks_see_what_they_see_in_fit(kit: Kit, folder: Path) -> None:
    def run(loop: Callable[..., Any], **limits: int) -> Any:
        diary = Diary(lambda it: (it.mode == "train" and Hook().end_of_epoch(it), w_of(it)))
        trainer = dot_trainer(kit, diary, EvalHook(2), LrHook(factor=lambda t: 0.5**t), lr=0.5)
        loop(trainer, rows(1, 2, 4), ones(2), **limits)
        return diary.entries, dict(trainer.history)

    for limits in ({"max_epochs": 2}, {"max_iters": 3}, {"max_iters": 5}):
        wanted = run(lambda trainer, *data, **more: trainer.fit(*data, **more), **limits)
        for loop in (_reading, _with_own_data):
            equal(run(loop, **limits), wanted, f"{loop.__name__} with {limits}")


@about("update")
def the_frameworks_own_step_is_saved(kit: Kit, folder: Path) -> None:
    def native(trainer: BaseTrainer) -> float:
        batches = [trainer.to_numpy(trainer.batch)]
        return kit.plain_loop(trainer.model, trainer.optimizer, mean_output, batches)[0]

    _reading(dot_trainer(kit, work_dir=folder), rows(1, 2), None, native, max_iters=1)
    resumed = dot_trainer(kit, work_dir=folder)
    _reading(resumed, rows(1, 2), ones(1), native, max_epochs=1)
    close([w_of(resumed), *resumed.history["val/loss"]], [-0.3, -0.3], "w and its evaluation")
    close(resumed.history["train/loss"], [(0 - 0.2) / 2], "the epoch's mean")


class _NoisyMomentum(Saves):
    """An optimizer of the user's own, which draws random numbers."""

    saved = ("velocity",)
    velocity = 0.0

    def __call__(self, gradient: float) -> float:
        self.velocity = 0.9 * self.velocity + gradient + np.random.normal()
        return self.velocity


def _check_every_boundary(kit: Kit, folder: Path, loop: Any, make_data: Callable[[], Any]) -> None:
    def run(work_dir: Path, *more: Hook, seed: int) -> Any:
        diary, momentum = Diary(lambda it: (it.lr, w_of(it))), _NoisyMomentum()
        hooks = LrHook(factor=lambda t: 0.9**t), LogHook(1), CheckpointHook(None, background=False)
        trainer = dot_trainer(kit, diary, *hooks, *more, work_dir=work_dir)
        seed_by_hand(trainer, seed)
        trainer.register_state("momentum", momentum)
        loop(trainer, make_data(), ones(1), lambda it: _descend(it, momentum), max_epochs=2)
        return diary.entries, w_of(trainer), dict(trainer.history), logged_rows(work_dir)

    boundaries = KeepEveryBoundary(folder / "boundaries")
    unbroken = run(folder / "unbroken", boundaries, seed=0)
    equal(len(boundaries.copies), 6, "the number of boundaries")
    for copy in boundaries.copies:  # with another seed: all must come from the checkpoint
        equal(run(copy, seed=1), unbroken, f"the run resumed from {copy.name}")


@about("update")
def resumes_exactly_from_every_boundary(kit: Kit, folder: Path) -> None:
    column = np.arange(4, dtype="f4")[:, None]
    _check_every_boundary(kit, folder, _reading, lambda: ArrayLoader(column, 2, shuffle=True))


@about("update")
def resumes_exactly_with_its_own_data(kit: Kit, folder: Path) -> None:
    _check_every_boundary(kit, folder, _with_own_data, lambda: rows(1, 2))


@about("update")
def windows_and_passes_give_weighted_means(kit: Kit, folder: Path) -> None:
    def evaluate() -> None:
        run.begin_pass(data=[*rows(1, size=3), *rows(5)])
        while batches := run.next_iter():
            run.end_iter({"score": batches[0].mean()})
        run.end_pass({"count": 4})

    trainer = dot_trainer(kit, BackwardHook(accumulate=2))
    data = [*rows(2, size=3), *rows(6, 9)]
    run = trainer.drive(train_data=data, max_epochs=1, evaluate=evaluate)
    losses = []
    with run:
        while run.begin_epoch():
            while window := run.next_iter():
                for batch in window:
                    run.record(batch.mean())
                run.end_iter()
                losses.append(trainer.metrics.latest("train/loss"))
            run.end_epoch()
    equal(losses, [(2 * 3 + 6) / 4, 9], "the windows' losses")
    wanted = {"train/loss": [21 / 5], "val/score": [(3 + 5) / 4], "val/count": [4]}
    close(dict(trainer.history), wanted, "the history")


@about("update")
def stops_signals_and_errors(kit: Kit, folder: Path) -> None:
    ends = On(after_train_epoch=lambda it: it.step)
    trainer = dot_trainer(kit, at_step(2, lambda it: it.request_stop()), ends, work_dir=folder)
    _with_own_data(trainer, ones(5), max_epochs=2)
    equal([trainer.step, ends.seen, trainer.checkpoint_steps()], [2, [], [2]], "after a stop")

    handler = signal.getsignal(signal.SIGTERM)
    preempt = at_step(3, lambda _: signal.raise_signal(signal.SIGTERM))
    with raises(Preempted):
        _with_own_data(dot_trainer(kit, preempt, work_dir=folder), ones(5), max_epochs=2)

    last = On(on_error=lambda _, error: type(error), teardown=lambda it: it.step)
    with raises(Crash):
        _with_own_data(dot_trainer(kit, last, work_dir=folder), ones(5), None, crash, max_epochs=2)
    equal(last.seen, [Crash, 3], "on_error and teardown")
    expect(signal.getsignal(signal.SIGTERM) is handler, "the signal handler was left behind")


@about("update")
def a_rollback_leaves_out_the_batch(kit: Kit, folder: Path) -> None:
    ends = On(after_train_epoch=lambda it: it.step)
    trainer = dot_trainer(kit, RollbackHook(), ends, lr=1.0, work_dir=folder)
    _reading(trainer, rows(1, np.nan, 4), max_epochs=1)
    equal([w_of(trainer), ends.seen], [-5, [2]], "w and the epoch's end")


@about("update")
def hooks_see_the_gradients_and_may_skip_the_update(kit: Kit, folder: Path) -> None:
    sees = On(before_update=lambda it: (it.grad_norm(), *it.gradients()))
    trainer = dot_trainer(kit, sees, at_step(1, lambda it: it.skip_update(), "before_update"))
    with trainer.drive(train_data=rows(2, 3, 5), max_epochs=1, before_update=True) as run:
        run.begin_epoch()
        answers = []
        while run.next_iter():
            with raises(ConfigError, r"before_update\(\) before end_iter"):
                run.end_iter()
            answers.append(
                run.before_update(kit.backward(trainer.model, mean_output, trainer.batch))
            )
            run.end_iter(1.0)
    equal(sees.seen, [(2, "w"), (3, "w"), (5, "w")], "the gradients")
    equal([answers, trainer.updates], [[True, False, True], 2], "the updates")


@about("update")
def a_host_keeps_its_saves_signals_and_seeding(kit: Kit, folder: Path) -> None:
    def run(resume: Any, w: float) -> Any:
        diary = Diary(lambda it: (it.lr, signal.getsignal(signal.SIGTERM) is handler))
        hooks = [diary, CheckpointHook(2), LrHook(factor=lambda t: 0.5**t)]
        trainer = dot_trainer(kit, *hooks, lr=1.0, w=[w], work_dir=folder, seed=0)

        def save(state: dict[str, Any]) -> None:
            saved[trainer.step] = deepcopy(state), w_of(trainer)

        np.random.seed(7)
        host = {"save": save, "signals": False, "seeding": False, "resume": resume}
        _reading(trainer, rows(1, 2, 4), max_epochs=1, **host)
        equal(np.random.random(), np.random.RandomState(7).random(), "the host's next draw")
        expect(all(it[-1][1] for it in diary.entries), "the host's signal handler was replaced")
        return w_of(trainer), diary.entries, dict(trainer.history), trainer.checkpoint_steps()

    saved: dict[int, Any] = {}
    handler = signal.getsignal(signal.SIGTERM)
    unbroken = run("auto", 0.0)
    equal([unbroken[0], unbroken[-1], list(saved)], [-3, [], [2, 3]], "w, our saves and the host's")
    equal(run(*saved[2]), unbroken, "the run resumed from the host's state")


@about("update")
def mistakes_are_refused(kit: Kit, folder: Path) -> None:
    with dot_trainer(kit).drive(max_epochs=1) as run:
        with raises(ConfigError, r"begin_epoch\(\) before begin_iter"):
            run.begin_iter()
        run.begin_epoch()
        with raises(ConfigError, "train_data"):
            run.next_iter()
        run.begin_iter()
        with raises(ConfigError, r"end_iter\(\) before end_epoch"):
            run.end_epoch()
        with raises(ConfigError, "scalar"):
            run.end_iter(np.ones(3))
        run.end_iter(1.0)
    with raises(ConfigError, "only inside"):
        run.begin_epoch()
    for hook in (On(before_update=lambda _: None), BackwardHook(clip_norm=1.0)):
        try:
            _reading(dot_trainer(kit, hook), ones(1), max_epochs=1)
        except UnsupportedError as refusal:
            expect("its own updates" in str(refusal), f"The reason is: {refusal}")
        else:
            raise AssertionError(f"{hook.name} has a say in the update, and was not refused.")
