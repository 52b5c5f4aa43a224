"""`fuse` and `prefetch` change when work is done, and nothing else."""

import random
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, ConfigError, Preempted
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash_after,
    dot_trainer,
    ones,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook, CheckpointHook, LrHook, ModelEmaHook


def _in_one_buffer(count: int) -> Iterator[Any]:
    [batch] = ones(1)
    for value in range(1, count + 1):
        batch[:] = value
        yield batch


@about("data")
def fused_iterations_have_their_own_batch_rate_and_average(kit: Kit, folder: Path) -> None:
    ema, look = ModelEmaHook(0.5), at_step(6, w_of)
    trainer = dot_trainer(kit, LrHook(factor=lambda t: 1 / (t + 1)), ema, look, fuse=4)
    trainer.fit(_in_one_buffer(11), max_epochs=1)
    average = 0.0
    for step in range(1, 12):  # each gradient cancels its factor
        average = (average - 0.1 * step) / 2
    close([look.seen[5], w_of(trainer)], [-0.6, -1.1])
    close(trainer.to_numpy(ema.weights())["w"], [average], "the average")


class _Noisy:
    """A stream with its own generator. It may fail after a draw."""

    def __init__(self, fails_at: int | None = None) -> None:
        self.own, self._fails_at = np.random.default_rng(0), fails_at

    def __iter__(self) -> Iterator[Any]:
        for at in range(12):
            value = self.own.random()
            if at == self._fails_at:
                raise Crash
            yield from rows(value)


_NOISE = np.random.default_rng(0).random(24).astype(np.float32).tolist()


def _batches() -> On:
    return On(after_train_iter=lambda it: [float(one[0, 0]) for one in it.batches])


def _flat(*hooks: On) -> list[float]:
    return [value for hook in hooks for window in hook.seen for value in window]


@about("update")
def prefetch_reads_ahead_and_no_further(kit: Kit, folder: Path) -> None:
    read, readers, seen = threading.Semaphore(0), [], _batches()

    def batches() -> Iterator[Any]:
        for batch in _in_one_buffer(12):
            readers.append(threading.current_thread())
            read.release()
            yield batch

    def wait_for_three_more(trainer: BaseTrainer) -> None:
        expect(all(read.acquire(timeout=60) for _ in range(8)), "nothing is read ahead")
        equal(len(readers), 8, "the batches read")

    trainer, data = dot_trainer(kit, at_step(5, wait_for_three_more), seen), batches()
    trainer.fit(data, max_iters=6, prefetch=3)
    trainer.fit(data, max_iters=12)  # with what the first call had read
    equal(_flat(seen), [float(it) for it in range(1, 13)])
    expect(threading.current_thread() not in readers[1:], "the training thread has read")


@about("update")
def prefetch_resumes_where_training_was(kit: Kit, folder: Path) -> None:
    first, second = _batches(), _batches()
    options: dict[str, Any] = {"work_dir": folder, "seed": 0}
    draws = [On(before_train_iter=lambda _: random.random()) for _ in "12"]
    with raises(Crash):
        hooks = BackwardHook(accumulate=2), CheckpointHook(4), crash_after(4), first, draws[0]
        dot_trainer(kit, *hooks, **options).fit(_Noisy(), max_epochs=2, prefetch=3)
    trainer = dot_trainer(kit, BackwardHook(accumulate=2), second, draws[1], **options)
    trainer.fit(_Noisy(), max_epochs=2, prefetch=3)
    equal(_flat(first, second), _NOISE)
    plain = random.Random(0)
    equal(draws[0].seen[:4] + draws[1].seen, [plain.random() for _ in range(12)], "the draws")


@about("update")
def prefetch_keeps_a_native_loaders_order(kit: Kit, folder: Path) -> None:
    samples, orders = list(np.arange(8, dtype=np.float32)[:, None]), []
    for prefetch in (0, 2):
        trainer = dot_trainer(kit, seen := _batches(), seed=0)
        for limit in (5, 16):
            trainer.fit(kit.loader(samples, 1, shuffle=True), max_iters=limit, prefetch=prefetch)
        orders.append(_flat(seen))
    equal(orders[1], orders[0])
    equal(sorted(orders[1][:8]), [float(it) for it in range(8)])


@about("update")
def a_prefetched_read_that_fails_loses_no_step(kit: Kit, folder: Path) -> None:
    first, second = _batches(), _batches()
    with raises(Crash):
        dot_trainer(kit, first, work_dir=folder).fit(_Noisy(10), max_epochs=2, prefetch=4)
    trainer = dot_trainer(kit, second, work_dir=folder)
    trainer.fit(_Noisy(), max_epochs=2)
    equal((trainer.resume_step, _flat(first, second)), (10, _NOISE))


@about("update")
def a_signal_does_not_save_what_prefetch_has_read(kit: Kit, folder: Path) -> None:
    first, second = _batches(), _batches()
    send = at_step(5, lambda _: signal.raise_signal(signal.SIGTERM))
    with raises(Preempted):
        dot_trainer(kit, first, send, work_dir=folder).fit(_Noisy(), max_epochs=2, prefetch=4)
    dot_trainer(kit, second, work_dir=folder).fit(_Noisy(), max_epochs=2, prefetch=1)
    equal(_flat(first, second), _NOISE)


@about("update")
def prefetch_refuses_a_generator_that_training_shares(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit)
    with raises(ConfigError, "NumPy's global generator", "leave out prefetch"):
        trainer.fit((rows(np.random.random())[0] for _ in range(9)), max_epochs=1, prefetch=2)
    equal(trainer.step, 0)
    data = _Noisy()
    trainer = dot_trainer(kit, On(after_train_iter=lambda _: data.own.random()))
    with raises(ConfigError, r"a generator \(own\), which training shares"):
        trainer.fit(data, max_epochs=1, prefetch=2)
