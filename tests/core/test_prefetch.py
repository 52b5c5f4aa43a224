"""The harder cases of `prefetch`, in which the backend does not matter."""

import os
import random
import signal
import threading

import numpy as np
import pytest
import torch

from hookcore import ConfigError, Preempted
from hookcore._run import signals
from hookcore.conformance._fixtures import On, dot_trainer, rows


def values():
    return On(after_train_iter=lambda it: float(it.batch[0, 0]))


class Stalling:
    def __init__(self, at=None):
        self.own, self.at, self.released = np.random.default_rng(0), at, threading.Event()

    def __iter__(self):
        for at in range(30):
            value = self.own.random()
            if at == self.at:
                self.released.wait(60)
            yield from rows(value)


def test_a_signal_ends_the_wait_for_a_stalled_read(any_kit, tmp_path, monkeypatch):
    def signal_soon(trainer):
        if trainer.step == 20:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGTERM]).start()

    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.05)
    first, second, data = values(), values(), Stalling(20)
    trainer = dot_trainer(any_kit, first, On(after_train_iter=signal_soon), work_dir=tmp_path)
    with pytest.raises(Preempted):
        trainer.fit(data, max_epochs=1, prefetch=3)
    data.released.set()
    dot_trainer(any_kit, second, work_dir=tmp_path).fit(Stalling(), max_epochs=1, prefetch=3)
    assert len(first.seen) == 20
    assert first.seen + second.seen == np.random.default_rng(0).random(30).astype("f4").tolist()


class DrawingSampler:
    def __len__(self):
        return 70

    def __iter__(self):
        return (random.randrange(100) for _ in range(70))


def test_a_sampler_borrows_the_global_generators_only_while_training_waits(any_kit):
    def train(prefetch):
        seen, draws = values(), On(after_train_iter=lambda _: random.random())
        loader = torch.utils.data.DataLoader(torch.arange(100.0)[:, None], sampler=DrawingSampler())
        dot_trainer(any_kit, seen, draws, seed=0).fit(loader, max_epochs=2, prefetch=prefetch)
        return seen.seen, draws.seen

    assert train(4) == train(0)


def test_a_loader_that_begins_to_draw_late_is_refused(any_kit):
    batches = (rows(torch.rand(()).item() if at > 9 else 0)[0] for at in range(200))
    with pytest.raises(ConfigError, match="torch's global generator"):
        dot_trainer(any_kit).fit(batches, max_epochs=1, prefetch=2)


def test_no_thread_outlives_fit(any_kit):
    before = set(threading.enumerate())
    dot_trainer(any_kit).fit(Stalling(), max_iters=9, prefetch=4)
    assert not [it for it in set(threading.enumerate()) - before if "prefetch" in it.name]


@pytest.mark.parametrize("prefetch", [-1, 1.5, "2"])
def test_prefetch_is_a_whole_number(any_kit, prefetch):
    with pytest.raises(ConfigError, match="prefetch"):
        dot_trainer(any_kit).fit(rows(1), max_epochs=1, prefetch=prefetch)
