"""Writes a run of each backend into the folder of the current format, from version 2 on.

Once a version is released, its runs are never made again.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from hookcore import ArrayLoader, hooks
from hookcore._checkpoint.manifest import FORMAT_VERSION, read_manifest, seal
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import Crash, On, crash_after, mlp_trainer, samples

TARGET = Path(__file__).parents[1] / f"format_{FORMAT_VERSION}"
SAVED_STEP = 4


def loss_fn(model, batch, values):
    return values["scale"] * ((model(batch[0]) - batch[1]) ** 2).mean()


def steer(trainer):
    if trainer.step in (0, 2):  # so that only the checkpoint can tell a resumed run of it
        trainer.set_value("scale", 1 / (1 + trainer.step))
    if trainer.step == 2:
        trainer.set_trainable(list(trainer.parameters())[-1], False)


def fit(kit, work_dir, *more):
    """Three epochs of three updates. Returns the trainer, and what it has ended with."""
    listed = [
        On(before_train_iter=steer),
        hooks.BackwardHook(global_batch=16),
        hooks.ModelEmaHook(0.5),
        hooks.CheckpointHook(SAVED_STEP, 1, "val/loss", "min", background=False, save_frozen=False),
        hooks.LogHook(1),
        hooks.CsvLogHook(1),
        hooks.FingerprintHook(),
    ]
    options = {"loss_fn": loss_fn, "work_dir": work_dir, "config": {"fold": 2}}
    trainer = mlp_trainer(kit, *listed, *more, dropout=0.25, batchnorm=True, **options)
    trainer.set_trainable(next(iter(trainer.parameters())), False)
    sets = {"val": ArrayLoader(samples(8, seed=2), 8), "other": ArrayLoader(samples(8, seed=3), 8)}
    history = trainer.fit(ArrayLoader(samples(48), 8, shuffle=True), sets, max_epochs=3)
    return trainer, {
        **{name: it.tolist() for name, it in trainer.get_weights().items()},
        **{name: history[name] for name in ("train/loss", "val/loss", "other/loss")},
    }


def make(backend):
    kit, target = load_kit(backend), TARGET / backend
    with tempfile.TemporaryDirectory() as folder:
        _, end = fit(kit, Path(folder, "unbroken"))
        with suppress(Crash):
            fit(kit, Path(folder, "run"), crash_after(SAVED_STEP + 1))
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(Path(folder, "run"), target / "run", ignore=shutil.ignore_patterns(".l*"))
    for checkpoint in target.glob("run/checkpoints/step-*"):
        for marker in checkpoint.rglob("commit_success.txt"):  # orbax notes the path in it
            marker.write_text("")
        facts = read_manifest(checkpoint)
        (checkpoint / "manifest.json").unlink()
        seal(checkpoint, facts)
    (target / "end.json").write_text(json.dumps(end) + "\n")
    for path in target.rglob("*"):
        if path.is_file() and folder.encode() in path.read_bytes():
            raise SystemExit(f"{path} holds the path at which it was made.")


if __name__ == "__main__":
    for backend in ("torch", "paddle", "jax"):
        make(backend)
