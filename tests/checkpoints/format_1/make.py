"""Made the checkpoints in this folder: python tests/checkpoints/format_1/make.py

They stand for the runs that users have on disk. Once version 1 is released they are never
made again: a change that cannot resume from them needs a new format version and a reader
for this one.
"""

import json
import shutil
import tempfile
from pathlib import Path

from hookcore import ArrayLoader
from hookcore._checkpoint.manifest import read_manifest, seal
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import mlp_trainer, samples
from hookcore.hooks import BackwardHook, CheckpointHook, EarlyStopHook, LrHook, ModelEmaHook

HERE = Path(__file__).parent
SAVED_STEP = 4


def fit(kit, work_dir=None, resume="auto"):
    """Three epochs of three updates. Returns the trainer, and what it has ended with."""
    hooks = [
        BackwardHook(accumulate=2),
        LrHook(warmup=6),
        ModelEmaHook(0.5),
        EarlyStopHook("val/loss", "min", patience=9),
        CheckpointHook(SAVED_STEP, keep=None, monitor="val/loss", mode="min"),
    ]
    trainer = mlp_trainer(kit, *hooks, dropout=0.25, batchnorm=True, work_dir=work_dir)
    data = ArrayLoader(samples(40), 8, shuffle=True), ArrayLoader(samples(8, seed=2), 8)
    history = trainer.fit(*data, max_epochs=3, resume=resume)
    return trainer, {
        **{name: it.tolist() for name, it in trainer.get_weights().items()},
        **{name: history[name] for name in ("train/loss", "val/loss")},
    }


def make(backend):
    target, name = HERE / backend, f"step-{SAVED_STEP:08d}"
    with tempfile.TemporaryDirectory() as work_dir:
        _, end = fit(load_kit(backend), work_dir)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(Path(work_dir, "checkpoints", name), target / name)
    for marker in target.rglob("commit_success.txt"):  # orbax notes the path in it
        marker.write_text("")
    facts = read_manifest(target / name)
    (target / name / "manifest.json").unlink()
    seal(target / name, facts)
    (target / "end.json").write_text(json.dumps(end) + "\n")
    for path in target.rglob("*"):
        if path.is_file() and work_dir.encode() in path.read_bytes():
            raise SystemExit(f"{path} holds the path at which it was made.")


if __name__ == "__main__":
    for backend in ("torch", "paddle", "jax"):
        make(backend)
