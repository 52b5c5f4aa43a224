"""Runs with drawn hooks, options and breaks end as the unbroken run does.

HOOKCORE_DRAWS sets the number of draws on each backend, and HOOKCORE_FIRST_DRAW the first seed.
"""

import json
import os
import random
import signal
from contextlib import suppress

import numpy as np
import pytest

from hookcore import ArrayLoader, Hook, Preempted, hooks, schedules
from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import (
    Crash,
    Stream,
    contents_of,
    layers,
    logged_rows,
    samples,
    squared_error,
)

FIRST = int(os.environ.get("HOOKCORE_FIRST_DRAW", 0))
DRAWS = {"torch": 50, "paddle": 30, "jax": 6}
STAGES = ("before_train_iter", "after_train_iter", "after_train_epoch", "after_val_iter")


class Breaks(Hook):
    """Each break is a step, a stage and a kind, and happens once."""

    def __init__(self, breaks):
        self.breaks = breaks
        for stage in STAGES:
            setattr(self, stage, lambda trainer, stage=stage: self._strike(trainer, stage))

    def _strike(self, trainer, stage):
        for due in [it for it in self.breaks if it[:2] == (trainer.step, stage)][:1]:
            self.breaks.remove(due)
            if due[2] == "exception":
                raise Crash
            if due[2] == "signal":
                signal.raise_signal(signal.SIGTERM)
            else:
                trainer.request_stop(pause=True)


class Samples:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def build(kit, seed, work_dir, breaks):
    """The same script for each seed: a trainer, and the arguments of its `fit`."""
    draw = random.Random(seed)

    def maybe(chance=0.35):
        return draw.random() < chance

    model = kit.mlp(layers(4, 8, 2), dropout=draw.choice([0.0, 0.3]), batchnorm=maybe())
    optimizer = kit.optimizer(model, draw.choice(["sgd", "momentum", "adamw"]), 0.05)
    first = next(iter(kit.trainer(model, None, squared_error).parameters()))
    monitor = {"monitor": "val/loss", "mode": draw.choice(["min", "max"])}
    saving = {"keep": draw.choice([1, 3, None]), "save_frozen": maybe(0.5), "background": maybe()}
    warmup = draw.choice([0, 3, schedules.Warmup(4, mode="auto", factor=0.1)])
    by = "iter" if isinstance(warmup, schedules.Warmup) else draw.choice(["iter", "epoch"])
    listed = [
        hooks.BackwardHook(accumulate=draw.choice([1, 1, 2]), clip_norm=draw.choice([None, 1.0])),
        hooks.CheckpointHook(
            draw.choice([2, 3, "1 epoch"]), **saving, **monitor if maybe() else {}
        ),
        hooks.EvalHook(draw.choice([2, 5, "1 epoch"]), at_start=maybe(0.2)),
        hooks.LogHook(draw.choice([1, 3])),
        hooks.LrHook(scheduler=kit.halving_scheduler(optimizer, 0.05), by=by, warmup=warmup)
        if maybe()
        else hooks.LrHook(factor=draw.choice([None, lambda t: 0.9**t]), warmup=warmup),
    ]
    restores, diverges = maybe(), maybe(0.4)
    options = [
        hooks.FreezeHook(first, until=draw.choice([None, 2, 5, "1 epoch"])),
        hooks.ModelEmaHook(0.7, warmup=maybe(), buffers=draw.choice(["copy", "average"])),
        hooks.ReduceLrOnPlateauHook(**monitor, factor=0.5, patience=1),
        hooks.EarlyStopHook(**monitor, patience=draw.choice([3, 99]), restore_best=restores),
        hooks.SafetensorsHook(draw.choice([2, "1 epoch"]), keep=draw.choice([None, 2])),
        hooks.CsvLogHook(2),
        hooks.ValLossHook(ArrayLoader(samples(4, 3), 4), every=3, curves=False),
        *[hooks.SwaHook(1, draw.choice([1, 2]), max_batches=0)] * (not restores),
    ]
    listed += [it for it in options if maybe(0.5)]
    x, y = samples(24)
    if diverges:
        y[draw.randrange(24)] = np.nan
        listed.append(hooks.RollbackHook(spike_factor=None, lr_factor=draw.choice([1.0, 0.5])))
    data = draw.choice(
        [
            lambda: ArrayLoader((x, y), 4, shuffle=True),
            lambda: kit.loader(Samples(x, y), 4, shuffle=True),
            lambda: Stream(ArrayLoader((x, y), 4)),
        ]
    )()
    limits = draw.choice([{"max_epochs": 2}, {"max_epochs": 3}, {"max_iters": 8}])
    hooked = {"hooks": [*listed, Breaks(breaks)], "work_dir": work_dir, "seed": 0}
    trainer = kit.trainer(model, optimizer, squared_error, **hooked)
    return trainer, {"train_data": data, "val_data": ArrayLoader(samples(8, 2), 4), **limits}


def outcome(kit, seed, work_dir, breaks):
    draw, trainer = random.Random(-seed), None
    for _ in range(len(breaks) + 1):
        # After a pause, the next call may come from the same trainer.
        if trainer is None or not trainer.is_paused or draw.random() < 0.5:
            trainer, arguments = build(kit, seed, work_dir, breaks)
        with suppress(Crash, Preempted):
            history = trainer.fit(**arguments)
            if not trainer.is_paused:
                break
    else:
        pytest.fail(f"Draw {seed} has not ended.")
    files = contents_of(work_dir)
    weights = {k: it for k, it in files.items() if k.startswith(("safetensors", "swa."))}
    newest = work_dir / "checkpoints" / f"step-{trainer.checkpoint_steps()[-1]:08d}"
    best = trainer.best_checkpoint
    return {
        "weights": trainer.get_weights(),
        "history": [dict(history), history.steps],
        "log": logged_rows(work_dir),
        "weight files": dict(sorted(weights.items())),
        "last checkpoint": [
            newest.name,
            json.loads((newest / "manifest.json").read_text())["score"],
        ],
        "best checkpoint": best and best.name,
    }


def test_a_broken_run_ends_as_the_unbroken_one(kit, tmp_path_factory):
    for seed in range(FIRST, FIRST + int(os.environ.get("HOOKCORE_DRAWS", DRAWS[kit.name]))):
        draw, folder = random.Random(f"breaks {seed}"), tmp_path_factory.mktemp("draw")
        breaks = [
            (
                draw.randrange(1, 10),
                draw.choice(STAGES),
                draw.choice(["exception", "signal", "pause"]),
            )
            for _ in range(draw.randint(1, 3))
        ]
        unbroken, what = outcome(kit, seed, folder / "unbroken", []), f"draw {seed}, {breaks}: "
        equal(outcome(kit, seed, folder / "broken", breaks), unbroken, what)
