"""What FingerprintHook adds to an iteration of the small job, and of 3 million parameters."""

import importlib
import itertools
import sys
import tempfile
from functools import partial

import numpy as np
from timing import one_core, quiet, show, take_turns

from hookcore import Hook
from hookcore.conformance import load_kit
from hookcore.hooks import FingerprintHook

JOBS = {
    "the small job": ((64, 64, 10), 32, 32, 21, 8),
    "3 million parameters": ((1024,) * 4, 256, 1, 21, 4),
}


class Empty(Hook):
    def after_train_iter(self, trainer):
        pass


def loop(kit, widths, folder, *hooks):
    shapes = itertools.pairwise(widths)
    model = kit.mlp([(np.full(it, 0.01, "f4"), np.zeros(it[1], "f4")) for it in shapes])
    optimizer = kit.optimizer(model, "adamw", 1e-4)
    trainer = kit.trainer(model, optimizer, squared_error, hooks=hooks, work_dir=folder)
    return partial(trainer.fit, max_epochs=1)


def squared_error(model, batch):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


if __name__ == "__main__":
    one_core()
    kit = load_kit(sys.argv[1])
    if kit.name == "jax":
        importlib.import_module("jax").config.update("jax_cpu_enable_async_dispatch", False)
    quiet()
    for job, (widths, size, iterations, rounds, turns) in JOBS.items():
        draw = np.random.default_rng(0).normal
        batch = tuple(
            kit.tensor(draw(size=(size, it)).astype("f4")) for it in (widths[0], widths[-1])
        )
        with tempfile.TemporaryDirectory() as folder:
            one, other, third = (f"{folder}/{it}" for it in range(3))
            loops = {
                "hookcore": loop(kit, widths, one),
                "with an empty hook": loop(kit, widths, third, Empty()),
                "with fingerprints": loop(kit, widths, other, FingerprintHook()),
            }
            show(
                f"Fingerprints of {job} on {kit.name}",
                take_turns(loops, batch, iterations, rounds, turns),
                digits=3,
            )
