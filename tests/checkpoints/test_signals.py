"""Signals within one process. test_processes.py sends them to whole groups."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from hookcore import Preempted
from hookcore.conformance._fixtures import On, at_step, dot_trainer, ones, rows, w_of
from hookcore.hooks import CheckpointHook


@pytest.fixture(autouse=True)
def earlier_handlers():
    """They are put back however `fit` ends, and are not called meanwhile."""
    called = []

    def handler(number, frame):
        called.append(number)

    before = {it: signal.signal(it, handler) for it in (signal.SIGTERM, signal.SIGINT)}
    yield
    after = [signal.signal(*it) for it in before.items()]
    assert (after, called) == ([handler, handler], [])


def send(*numbers):
    return lambda trainer: [signal.raise_signal(number) for number in numbers]


@pytest.mark.parametrize(
    ("numbers", "error"),
    [
        ([signal.SIGTERM], Preempted),
        ([signal.SIGTERM, signal.SIGTERM], Preempted),
        ([signal.SIGINT], KeyboardInterrupt),
    ],
)
def test_the_iteration_is_finished_and_saved(any_kit, tmp_path, numbers, error):
    errors = On(on_error=lambda trainer, error: type(error))
    sender = at_step(2, send(*numbers), "before_train_iter")
    trainer = dot_trainer(any_kit, sender, errors, work_dir=tmp_path)
    with pytest.raises(error):
        trainer.fit(ones(9), max_epochs=1)
    assert (trainer.checkpoint_steps(), errors.seen) == ([3], [error])
    resumed = dot_trainer(any_kit, work_dir=tmp_path)
    resumed.fit(ones(9), max_epochs=1)
    assert (resumed.resume_step, w_of(resumed)) == (3, pytest.approx(-0.9))


def test_the_second_ctrl_c_waits_for_neither_the_iteration_nor_a_write(any_kit, tmp_path):
    sender = at_step(2, send(signal.SIGINT, signal.SIGINT), "before_train_iter")
    trainer = dot_trainer(any_kit, CheckpointHook(2), sender, work_dir=tmp_path)
    release, writer = threading.Event(), trainer._engine.writer
    snapshot = writer.snapshot

    def held(*arguments, **options):
        pending = snapshot(*arguments, **options)
        write = pending.write
        pending.write = lambda: (release.wait(60), write())
        return pending

    writer.snapshot = held
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(ones(9), max_epochs=1)
    assert (trainer.step, trainer.checkpoint_steps()) == (2, [])

    # The folder is free, so the write that was left behind must not touch the next run's.
    [left] = [it for it in threading.enumerate() if it.name == "hookcore-checkpoint"]
    following = dot_trainer(any_kit, work_dir=tmp_path)
    following.fit(ones(9), max_iters=5)
    (tmp_path / "checkpoints" / left.staging.name).mkdir()
    release.set()
    left.join(60)
    assert following.checkpoint_steps() == [5]


def test_a_signal_after_the_last_boundary_is_not_swallowed(any_kit, tmp_path):
    trainer = dot_trainer(any_kit, On(after_run=send(signal.SIGTERM)), work_dir=tmp_path)
    with pytest.raises(Preempted) as caught:
        trainer.fit(ones(2), max_epochs=1)
    assert (caught.value.code, trainer.checkpoint_steps()) == (143, [2])


def test_without_a_work_dir_a_signal_still_ends_the_run(any_kit):
    trainer = dot_trainer(any_kit, at_step(1, send(signal.SIGTERM)))
    with pytest.raises(Preempted):
        trainer.fit(ones(9), max_epochs=1)
    assert trainer.step == 1


def test_fit_works_off_the_main_thread(kit, tmp_path):
    trainer = dot_trainer(kit, work_dir=tmp_path)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trainer.fit, ones(2), max_epochs=1).result(120)
    assert (trainer.checkpoint_steps(), w_of(trainer)) == ([2], pytest.approx(-0.2))


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, lambda *_: None])
def test_a_warning_signal_saves_unless_the_user_has_a_say(any_kit, tmp_path, number, handler):
    before = signal.signal(number, handler)
    trainer = dot_trainer(any_kit, at_step(3, send(number)), work_dir=tmp_path)
    try:
        with suppress(Preempted):
            trainer.fit(ones(9), max_epochs=1)
    finally:
        assert signal.signal(number, before) == handler
    assert trainer.checkpoint_steps() == [3 if handler == signal.SIG_DFL else 9]


@pytest.mark.parametrize("stalled", ["train", "val"])
def test_a_stalled_loader_is_given_up(any_kit, tmp_path, monkeypatch, stalled):
    class Stalling:
        def __init__(self, stalls):
            self.stalls = stalls

        def __iter__(self):
            for at in range(5):
                value = random.random()
                if at == 3 and self.stalls:
                    signal.raise_signal(signal.SIGTERM)
                    assert threading.Event().wait(60)
                yield from rows(value)

    def fit(stalls, work_dir):
        trainer = dot_trainer(any_kit, work_dir=work_dir, seed=0)
        trainer.fit(*(Stalling(it == stalls) for it in ("train", "val")), max_epochs=2)
        return trainer

    monkeypatch.setattr("hookcore._run.signals._PATIENCE_SECONDS", 0.05)
    with pytest.raises(Preempted):
        fit(stalled, tmp_path)
    resumed = fit(None, tmp_path)
    assert resumed.resume_step == (3 if stalled == "train" else 5)
    assert resumed.history == fit(None, None).history
