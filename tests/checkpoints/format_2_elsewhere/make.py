"""Made the runs in this folder with commit 02a62e0. They are never made again.

They hold what format version 2 stores outside a `work_dir`: a mirror of each backend, and the
hooks' state in a Lightning and a transformers checkpoint.
"""

import json
import runpy
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from hookcore import hooks
from hookcore._checkpoint.manifest import read_manifest, seal
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import Crash, crash_after, layers, samples, squared_error

HERE = Path(__file__).parent
SAVED_STEP = 4


class Samples:
    def __init__(self, seed):
        self.x, self.y = samples(24, seed)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def fit(kit, work_dir, checkpoints, *more, data_seed=1):
    """Three epochs of three updates, with the framework's own loader and scheduler."""
    model = kit.mlp(layers(4, 8, 2), dropout=0.25)
    optimizer = kit.optimizer(model, "momentum", 0.1)
    listed = [checkpoints, hooks.LrHook(scheduler=kit.halving_scheduler(optimizer, 0.1)), *more]
    options = {"hooks": listed, "work_dir": work_dir, "seed": 0, "config": {"api_key": "old-key"}}
    trainer = kit.trainer(model, optimizer, squared_error, **options)
    history = trainer.fit(kit.loader(Samples(data_seed), 8, shuffle=True), max_epochs=3)
    weights = {name: it.tolist() for name, it in trainer.get_weights().items()}
    return trainer, {**weights, "train/loss": history["train/loss"]}


def fit_in_host(host, folder, resume=None):
    jobs = runpy.run_path(str(HERE.parents[1] / "backends/torch/hosts/jobs.py"))
    kind = jobs["LightningJob" if host == "lightning" else "TransformersJob"]
    ema = hooks.ModelEmaHook(0.7)
    plateau = hooks.ReduceLrOnPlateauHook("val/loss", "max", factor=0.5, patience=1)
    options = {"dropout": 0.3, "shuffle": True, "accumulate": 2, "schedule": "step"}
    job = kind(folder, [ema, plateau], epochs=3, save_every=None if resume else 1, **options)
    trainer = job.fit(resume).trainer
    averages = {f"average of {k}": it for k, it in trainer.to_numpy(ema.weights()).items()}
    end = {**job.weights(), **averages, "val/loss": trainer.history["val/loss"]}
    return job, {name: np.asarray(it).tolist() for name, it in end.items()}


def make_mirror(backend, folder):
    kit, target = load_kit(backend), HERE / backend
    _, end = fit(kit, folder / "unbroken", hooks.CheckpointHook(None))
    with suppress(Crash):
        saver = hooks.CheckpointHook(2, keep=None, remote=target / "mirror")
        fit(kit, folder / "run", saver, crash_after(SAVED_STEP + 1))
    for checkpoint in target.glob("mirror/step-*"):
        for marker in checkpoint.rglob("commit_success.txt"):  # orbax notes the path in it
            marker.write_text("")
        facts = read_manifest(checkpoint)
        (checkpoint / "manifest.json").unlink()
        seal(checkpoint, facts)
    return end


def make_hosted(host, folder):
    job, end = fit_in_host(host, folder)
    saved = job.checkpoints()[SAVED_STEP]
    (HERE / host).mkdir()
    if saved.is_dir():
        ignored = shutil.ignore_patterns("training_args.bin")
        shutil.copytree(saved, HERE / host / saved.name, ignore=ignored)
    else:
        import torch

        state = torch.load(saved, weights_only=True)  # ModelCheckpoint notes its folder
        state["callbacks"] = {k: it for k, it in state["callbacks"].items() if "Hook" in k}
        torch.save(state, HERE / host / "checkpoint-4.ckpt")
    return end


if __name__ == "__main__":
    for name in ("torch", "paddle", "jax", "lightning", "transformers"):
        make = make_hosted if name in ("lightning", "transformers") else make_mirror
        with tempfile.TemporaryDirectory() as scratch:
            end = make(name, Path(scratch))
        (HERE / name / "end.json").write_text(json.dumps(end) + "\n")
        for path in (HERE / name).rglob("*"):
            if path.is_file() and scratch.encode() in path.read_bytes():
                raise SystemExit(f"{path} holds the path at which it was made.")
