"""A save of 400 MB: 8 square layers and Adam's two moments for each."""

import shutil
import sys
import tempfile
import threading
from pathlib import Path
from time import perf_counter, sleep

import numpy as np
from timing import quiet, show

from hookcore import Hook
from hookcore.hooks import CheckpointHook

WIDTH, LAYERS, ROUNDS = 2041, 8, 7


def on_torch():
    import torch

    from hookcore.backends.torch import Trainer

    model = torch.nn.Sequential(*[torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)])
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)

    def save(trainer, path):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)

    return Trainer, model, optimizer, "torch.save", save


def on_paddle():
    import paddle

    from hookcore.backends.paddle import Trainer

    model = paddle.nn.Sequential(*[paddle.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)])
    optimizer = paddle.optimizer.Adam(1e-6, parameters=model.parameters())

    def save(trainer, path):
        paddle.save({**model.state_dict(), **optimizer.state_dict()}, str(path))

    return Trainer, model, optimizer, "paddle.save", save


def on_jax():
    import optax
    import orbax.checkpoint as ocp
    from flax import nnx

    from hookcore.backends.jax import Trainer

    rngs, checkpointer = nnx.Rngs(0), ocp.StandardCheckpointer()
    model = nnx.Sequential(*[nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(LAYERS)])

    def save(trainer, path):
        state = {"model": trainer.copy_weights(), "optimizer": trainer.opt_state}
        trainer.synchronize()
        started = perf_counter()
        checkpointer.save(path, state)
        stall = perf_counter() - started
        checkpointer.wait_until_finished()
        return stall

    return Trainer, model, optax.adam(1e-6), "orbax's async save", save


def resident_megabytes():
    [line] = [it for it in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in it]
    return int(line.split()[1]) / 1000


def peak_while(is_running):
    peak = resident_megabytes()
    while is_running():
        peak = max(peak, resident_megabytes())
        sleep(0.002)
    return peak


class Alternate(Hook):
    """In each round: the framework's own save, then hookcore's, which training waits out."""

    priority = 1000

    def __init__(self, save, folder):
        self.save, self.folder = save, folder
        self.native, self.stalls, self.commits, self.extra = [], [], [], []
        self.copies, self.asked = [], None
        self.source, self.target = np.ones((2, 3 * LAYERS * WIDTH**2), np.float32)

    def after_train_iter(self, trainer):
        trainer.synchronize()
        if trainer.step == 1:
            return
        path, started = self.folder / "native", perf_counter()
        self.native.append(self.save(trainer, path) or perf_counter() - started)
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        started = perf_counter()
        np.copyto(self.target, self.source)
        self.copies.append(perf_counter() - started)
        self.before = resident_megabytes()
        trainer.request_checkpoint()
        self.asked = perf_counter()

    def before_train_iter(self, trainer):
        if self.asked is not None:
            self.stalls.append(perf_counter() - self.asked)
            writers = [it for it in threading.enumerate() if it.name == "hookcore-checkpoint"]
            self.extra.append(
                peak_while(lambda: any(it.is_alive() for it in writers)) - self.before
            )
            self.commits.append(perf_counter() - self.asked)


class Loaded(Hook):
    def after_resume(self, trainer):
        trainer.synchronize()
        self.at = perf_counter()


if __name__ == "__main__":
    trainer_class, model, optimizer, native_name, save = globals()[f"on_{sys.argv[1]}"]()
    quiet()
    data = [np.ones((1, WIDTH), np.float32)] * (ROUNDS + 3)
    with tempfile.TemporaryDirectory() as folder:
        rounds, loaded, loads = Alternate(save, Path(folder)), Loaded(), []
        hooks = [CheckpointHook(None, keep=1), rounds, loaded]
        trainer = trainer_class(
            model, optimizer, lambda it, x: it(x).mean(), hooks=hooks, work_dir=folder
        )
        for _ in range(ROUNDS + 1):
            started = perf_counter()
            trainer.fit(data, max_epochs=1)
            loads.append(getattr(loaded, "at", 0) - started)
    series = {
        native_name: rounds.native,
        "a bare copy of 400 MB": rounds.copies,
        "hookcore: stall": rounds.stalls,
        "hookcore: durable commit": rounds.commits,
        "hookcore: verified load": loads,
    }
    show(
        f"Saving on {sys.argv[1]}",
        {name: it[1 : ROUNDS + 1] for name, it in series.items()},
        "ms",
        3,
    )
    print(f"  first save: stall {rounds.stalls[0] * 1000:.0f} ms, peak +{rounds.extra[0]:.0f} MB")
    print(f"  later saves, which reuse its buffers: peak +{max(rounds.extra[1:]):.0f} MB")
