"""Made the runs in this folder, with hookcore 0.1.0 (commit 4c29d41) on the path.

Each is a `work_dir` as a kill would leave it in the middle of its second epoch, and `end.json` has
what that release made of it. They stand for the runs that users have on disk, so they are never
made again, and the programs below stay as they are.
"""

import csv
import json
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np

from hookcore import ArrayLoader, Hook, ProbeData, hooks
from hookcore.compat import cpu, modelscope, scepter
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import (
    On,
    at_step,
    layers,
    mlp_trainer,
    samples,
    scores,
    squared_error,
)

HERE = Path(__file__).parent
SAVED_STEP = 6
X, Y = samples(8)  # four batches of two


class Noisy:
    """Samples with noise from a private generator. It counts reads, which a replay would add."""

    def __init__(self, generator):
        self.generator, self.reads = generator, 0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.reads += 1
        return X[index] + np.float32(self.generator.random() if self.generator else 0), Y[index]


class Stream:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        for indices in np.random.permutation(8).reshape(4, 2):
            yield tuple(map(np.stack, zip(*(self.dataset[at] for at in indices), strict=True)))


class Resumable:
    """Gives `count` items in each pass, and starts each pass at another sample."""

    def __init__(self, dataset, count):
        self.dataset, self.count, self.passes, self.given = dataset, count, 0, 0

    def __iter__(self):
        while self.given < self.count:
            self.given += 1
            x, y = self.dataset[(self.given + 3 * self.passes) % 8]
            yield (x, y) if self.count == 8 else (x[None], y[None])
        self.passes, self.given = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "given": self.given}

    def load_state_dict(self, state):
        self.passes, self.given = state["passes"], state["given"]


def torch_loader(dataset):
    import torch

    generator = torch.Generator().manual_seed(1)
    return torch.utils.data.DataLoader(dataset, 2, shuffle=True, generator=generator)


def stateful_loader(dataset):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 2, shuffle=True, generator=torch.Generator().manual_seed(1))


def stateful_iterable_loader(dataset):
    from torch.utils.data import IterableDataset
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(type("Samples", (Resumable, IterableDataset), {})(dataset, 8), 2)


def paddle_loader(dataset):
    return load_kit("paddle").loader(dataset, 2, shuffle=True)


def paddle_iterable_loader(dataset):
    import paddle

    class Samples(paddle.io.IterableDataset):
        def __init__(self):
            self.dataset = dataset

        def __iter__(self):
            return (dataset[at] for at in np.random.permutation(8))

    return paddle.io.DataLoader(Samples(), batch_size=2)


def grain_loader(dataset):
    import grain

    on_this_thread = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.MapDataset.source(dataset).shuffle(1).to_iter_dataset(on_this_thread).batch(2)


def counting(base, stage):
    """A hook or callback of `base` that counts the calls of `stage`."""

    class Counting(base):
        calls = 0

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    def count(self, *arguments):
        self.calls += 1

    return type(f"Counting{base.__name__}", (Counting,), {stage: count})()


def saving(**options):
    return hooks.CheckpointHook(SAVED_STEP, keep=None, background=False, **options)


def on_data(backend, loader, generator=lambda: None):
    def run(work_dir, *more):
        dataset = Noisy(generator())
        listed = [saving(), hooks.HistoryHook(), hooks.DistSamplerHook(), *more]
        options = {"dropout": 0.25, "work_dir": work_dir, "default_hooks": False}
        trainer = mlp_trainer(load_kit(backend), *listed, **options)
        trainer.fit(loader(dataset), max_epochs=3)
        return trainer, {"reads": dataset.reads}

    return run


def with_every_hook(work_dir, *more):
    def disturb(trainer):
        if (trainer.epoch, trainer.inner_iter) == (0, 1):
            trainer.batch = [it * float("nan") for it in trainer.batch]
        trainer.probe("places", ProbeData([trainer.inner_iter], view_distribute=True))

    kit = load_kit("torch")
    model = kit.mlp(layers(4, 8, 2), dropout=0.25)
    optimizer = kit.optimizer(model, "adamw", 0.1)
    counters = [
        counting(Hook, "after_train_iter"),
        counting(cpu.HookBase, "after_iter"),
        counting(modelscope.Hook, "after_iter"),
        counting(scepter.Hook, "after_iter"),
    ]
    rollback = hooks.RollbackHook(lr_factor=0.5)
    listed = [
        On(before_train_iter=disturb),
        scores([5, 4, 1, 2, 3, 3, 3, 2] + [3] * 8),
        saving(monitor="val/score", mode="min"),
        hooks.CsvLogHook(4),
        hooks.EarlyStopHook("val/score", "min", patience=10, restore_best=True),
        hooks.EvalHook(1),
        hooks.LogHook(4),
        hooks.LrHook(scheduler=kit.halving_scheduler(optimizer, 0.1), by="epoch", warmup=9),
        hooks.ModelEmaHook(0.8, warmup=True),
        hooks.ProbeDataHook(4, modes=["train"]),
        hooks.ReduceLrOnPlateauHook("val/score", "min", factor=0.7, patience=2, cooldown=2),
        hooks.TensorboardLogHook(4),
        hooks.ValLossHook([samples(4, seed=3)], every=4, curves=False),
        rollback,
        *counters,
        *more,
    ]
    trainer = kit.trainer(model, optimizer, squared_error, hooks=listed, work_dir=work_dir, seed=0)
    trainer.fit(ArrayLoader((X, Y), 2, shuffle=True), [samples(4, seed=2)], max_epochs=4)
    return trainer, {"calls": [it.calls for it in counters], "rollbacks": rollback.rollbacks}


def stock_callbacks():
    from paddle import callbacks

    # No loss improves by this much, so the counters alone say when each acts.
    return [
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=99, verbose=0),
        callbacks.EarlyStopping(patience=3, min_delta=99, verbose=0, save_best_model=False),
        counting(callbacks.Callback, "on_train_batch_end"),
    ]


def with_callbacks(work_dir, *more):
    from hookcore.backends.paddle import from_callback

    dataset, callbacks = Noisy(np.random.default_rng(1)), stock_callbacks()
    listed = [saving(), *map(from_callback, callbacks), *more]
    trainer = mlp_trainer(load_kit("paddle"), *listed, dropout=0.25, work_dir=work_dir)
    trainer.fit(paddle_loader(dataset), [samples(4, seed=2)], max_epochs=9)
    return trainer, {"reads": dataset.reads, "calls": callbacks[-1].calls}


def in_paddle_model(work_dir, *more):
    import paddle

    from hookcore.backends.paddle import HookCallback

    kit = load_kit("paddle")
    network = kit.mlp(layers(4, 8, 2), dropout=0.25)
    model = paddle.Model(network)
    optimizer = kit.optimizer(network, "momentum", 0.1)
    model.prepare(optimizer, paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    data = paddle.io.TensorDataset([paddle.to_tensor(X), paddle.to_tensor(Y.argmax(1)[:, None])])
    callback = HookCallback([saving(), hooks.ModelEmaHook(0.8), *more], work_dir=work_dir, seed=0)
    callbacks = [callback, *stock_callbacks()]
    model.fit(data, data, batch_size=2, epochs=9, verbose=0, callbacks=callbacks)
    return callback.trainer, {"calls": callbacks[-1].calls}


RUNS = {
    "arrays-and-hooks": with_every_hook,
    "list": on_data("torch", lambda _: [(X[at::4], Y[at::4]) for at in range(4)]),
    "stream": on_data("torch", Stream, lambda: np.random.default_rng(1)),
    "stream-with-state": on_data("torch", lambda it: Resumable(it, 4), lambda: random.Random(1)),
    "torch-loader": on_data("torch", torch_loader, lambda: np.random.RandomState(1)),
    "stateful-loader": on_data("torch", stateful_loader, lambda: np.random.default_rng(1)),
    "stateful-iterable-loader": on_data("torch", stateful_iterable_loader),
    "grain": on_data("torch", grain_loader),
    "paddle-loader-and-callbacks": with_callbacks,
    "paddle-iterable-loader": on_data(
        "paddle", paddle_iterable_loader, lambda: np.random.default_rng(1)
    ),
    "paddle-model": in_paddle_model,
}


def read(path):
    if "tfevents" in path.name:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(path.parent)).Reload()
        tags = events.Tags()["scalars"]
        return {tag: [[it.step, it.value] for it in events.Scalars(tag)] for tag in tags}
    lines = path.read_text().splitlines()
    if path.suffix == ".csv":
        return [{key: it and float(it) for key, it in row.items()} for row in csv.DictReader(lines)]
    return [json.loads(it) for it in (lines if path.suffix == ".jsonl" else ["".join(lines)])]


def flat(value, path=""):
    """Every number and text by its path, without the measured times."""
    if not isinstance(value, dict | list | tuple):
        return {path.strip(): value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    kept = [it for it in pairs if not str(it[0]).startswith(("time", "memory/"))]
    return {at: leaf for key, it in kept for at, leaf in flat(it, f"{path} {key}").items()}


def finish(name, work_dir):
    """Run to the end, and return all that the run has ended with and has written."""
    trainer, end = RUNS[name](work_dir)
    end |= {"resumed at": trainer.resume_step, "step": trainer.step, "history": trainer.history}
    end["weights"] = {key: it.tolist() for key, it in trainer.get_weights().items()}
    for path in sorted(work_dir.rglob("*")):
        place = path.relative_to(work_dir)
        if "tfevents" in path.name:
            end["tensorboard"] = read(path)
        elif path.suffix in (".json", ".jsonl", ".csv") and place.parts[0] != "checkpoints":
            end[place.as_posix()] = read(path)
    return flat(end)


def make(name, scratch):
    target, run, saved = HERE / name, scratch / "run", f"checkpoints/step-{SAVED_STEP:08d}"

    def copy(trainer):
        shutil.copytree(run, target / "run", ignore=shutil.ignore_patterns("checkpoints"))
        shutil.copytree(run / saved, target / "run" / saved)

    RUNS[name](run, at_step(SAVED_STEP, copy, "before_train_iter"))
    for path in list(target.rglob("*")):
        if path.name.endswith("lock"):
            path.unlink()
        elif path.is_file() and str(scratch).encode() in path.read_bytes():
            raise SystemExit(f"{path} holds the path at which it was made.")
    end = finish(name, shutil.copytree(target / "run", scratch / "resumed"))
    unbroken = finish(name, scratch / "unbroken")
    differing = {key for key in end | unbroken if end.get(key) != unbroken.get(key)}
    if differing := {it for it in differing if not it.startswith(("resumed", "reads", "events"))}:
        raise SystemExit(f"{name} does not resume exactly: {sorted(differing)}")
    (target / "end.json").write_text(json.dumps(end) + "\n")


if __name__ == "__main__":
    for name in RUNS:
        if not (HERE / name).exists():
            with tempfile.TemporaryDirectory() as scratch:
                make(name, Path(scratch))
