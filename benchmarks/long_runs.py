"""Nothing grows with the length of a run: not a resume, memory, a checkpoint or an iteration."""

import statistics
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from saving import resident_megabytes
from timing import interleave, one_core, quiet, show

from hookcore import ArrayLoader, Hook
from hookcore.backends.torch import Trainer
from hookcore.hooks import CheckpointHook

SAMPLES = np.zeros((110_000 * 8, 1), np.float32)
LOADERS = {
    "a DataLoader in order": lambda: torch.utils.data.DataLoader(SAMPLES, 8),
    "a shuffled ArrayLoader": lambda: ArrayLoader(SAMPLES, 8, shuffle=True),
    "a shuffled DataLoader": lambda: torch.utils.data.DataLoader(SAMPLES, 8, shuffle=True),
}


def make_trainer(work_dir, *hooks):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Trainer(model, optimizer, lambda it, x: it(x).mean(), hooks=hooks, work_dir=work_dir)


class FirstBatch(Exception):
    pass


class Interrupt(Hook):
    def before_train_iter(self, trainer):
        raise FirstBatch


def time_to_first_batch(work_dir, make_loader):
    started = perf_counter()
    try:
        make_trainer(work_dir, Interrupt()).fit(make_loader(), max_epochs=1)
    except FirstBatch:
        return perf_counter() - started


def resuming(folder):
    for name, make_loader in LOADERS.items():
        contenders = {}
        for batch in (10, 100_000):
            work_dir = folder / f"{name}-{batch}"
            make_trainer(work_dir).fit(make_loader(), max_iters=batch)
            contenders[f"at batch {batch:,}"] = lambda at=work_dir, it=make_loader: (
                time_to_first_batch(at, it)
            )
        show(f"Resuming {name}, up to the first batch", interleave(contenders, 21), "ms")


class Gauge(Hook):
    def __init__(self):
        self.marks = []

    def after_train_iter(self, trainer):
        if trainer.step % 1000 == 0:
            self.marks.append(perf_counter())

    def after_checkpoint(self, trainer, path):
        if trainer.step in (100_000, 1_000_000):
            size = sum(file.stat().st_size for file in path.iterdir())
            each = statistics.median(np.diff(self.marks[-100:])) * 1000
            memory = resident_megabytes()
            print(f"  at {trainer.step:>9,}: {memory:.1f} MB, {size:,} bytes, {each:.1f} us")


if __name__ == "__main__":
    one_core()
    quiet()
    with tempfile.TemporaryDirectory() as folder:
        resuming(Path(folder))
        print("\nA million iterations: memory, checkpoint size, and the median iteration")
        trainer = make_trainer(
            Path(folder, "long"), Gauge(), CheckpointHook(50_000, background=False)
        )
        trainer.fit([torch.zeros(8, 1)] * 2_000_000, max_iters=1_000_000)
