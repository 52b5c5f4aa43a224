"""Samplers and loaders that carry something from epoch to epoch, against a plain loop."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import Crash, On, at_step, crash_after, dot_trainer
from hookcore.hooks import CheckpointHook

ROWS = torch.arange(12.0)[:, None]


class Buckets:
    def __init__(self):
        self.buckets, self.passes, self.size = [[*range(6)], [*range(6, 12)]], 0, 3

    def __iter__(self):
        self.passes += 1
        generator = random.Random(self.passes)
        generator.shuffle(self.buckets)
        for bucket in self.buckets:
            generator.shuffle(bucket)
            yield from (bucket[at : at + self.size] for at in range(0, 6, self.size))


class Indices:
    def __init__(self, kind):
        self.indices, self.kind = kind(range(12)), kind

    def __iter__(self):
        self.indices = self.kind(np.random.permutation(self.indices).tolist())
        return iter(self.indices)

    def __len__(self):
        return 12


class Reshuffled:
    def __init__(self):
        self.rows = list(ROWS)

    def set_epoch(self, epoch):
        random.shuffle(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def __len__(self):
        return 12


class Doubling:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return (2 * it for it in self.batches)


LOADERS = {
    "buckets": lambda: DataLoader(ROWS, batch_sampler=Buckets()),
    "a list": lambda: DataLoader(ROWS, 3, sampler=Indices(list)),
    "an array": lambda: DataLoader(ROWS, 3, sampler=Indices(np.array)),
    "a dataset": lambda: DataLoader(Reshuffled(), 3),
    "wrapped": lambda: Doubling(DataLoader(ROWS, batch_sampler=Buckets())),
    "persistent": lambda: Doubling(
        DataLoader(ROWS, 3, True, num_workers=1, persistent_workers=True)
    ),
}


def seed():
    random.seed(0), np.random.seed(0), torch.manual_seed(0)


def plain_epoch(loader, epoch):
    getattr(getattr(loader, "dataset", None), "set_epoch", bool)(epoch)
    return [it[:, 0].tolist() for it in loader]


def batches_of(loader, work_dir, *hooks, max_epochs=3):
    seen = On(after_train_iter=lambda it: it.batch[:, 0].tolist())
    options = {"work_dir": work_dir, "seed": None}
    trainer = dot_trainer(load_kit("torch"), seen, CheckpointHook(2, keep=None), *hooks, **options)
    trainer.fit(loader, max_epochs=max_epochs)
    return seen.seen


@pytest.mark.parametrize("is_same_object", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_has_the_plain_loops_batches(name, is_same_object, tmp_path):
    seed()
    loader = LOADERS[name]()
    wanted = [it for epoch in range(3) for it in plain_epoch(loader, epoch)]
    has_workers_left = name == "persistent" and is_same_object  # which the first epoch had not
    for step in (6, 10) if has_workers_left else (2, 4, 6, 10):
        seed()
        loader = LOADERS[name]()
        with pytest.raises(Crash):
            batches_of(loader, tmp_path / str(step), crash_after(step + 1))
        loader = loader if is_same_object else LOADERS[name]()
        assert batches_of(loader, tmp_path / str(step)) == wanted[step:]


def test_a_rollback_goes_back_to_the_first_epochs_order(tmp_path):
    loader = LOADERS["buckets"]()
    wanted = [it for epoch in range(3) for it in plain_epoch(loader, epoch)]
    once = iter([True])
    back = at_step(7, lambda it: next(once, False) and it.request_rollback(3))
    assert batches_of(LOADERS["buckets"](), tmp_path, back) == wanted[:7] + wanted[2:]


def test_what_the_script_sets_between_two_calls_counts(tmp_path):
    plain, own = LOADERS["buckets"](), LOADERS["buckets"]()
    for epoch, size in enumerate((3, 2, 6)):
        plain.batch_sampler.size = own.batch_sampler.size = size
        assert batches_of(own, tmp_path, max_epochs=epoch + 1) == plain_epoch(plain, epoch)
