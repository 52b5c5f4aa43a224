"""Made the run in this folder with commit 02a62e0. It is never made again.

For nnx modules in a list, format version 2 has the RNG counts among the weights, and the
optimizer has slots for the running statistics.
"""

import json
import shutil
import tempfile
from pathlib import Path

import optax
from flax import nnx

from hookcore import ArrayLoader, hooks
from hookcore._checkpoint.manifest import read_manifest, seal
from hookcore.backends.jax import Trainer
from hookcore.conformance._fixtures import samples

HERE = Path(__file__).parent
SAVED_STEP = 4


def loss_fn(layers, batch):
    values = batch[0]
    for layer in layers:
        values = layer(values)
    return ((values - batch[1]) ** 2).mean()


def fit(work_dir, steps):
    rngs = nnx.Rngs(0)
    model = [nnx.Linear(4, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)]
    listed = [hooks.ModelEmaHook(0.5)]
    trainer = Trainer(model, optax.adam(0.1), loss_fn, hooks=listed, work_dir=work_dir, seed=0)
    history = trainer.fit(ArrayLoader(samples(48), 8, shuffle=True), max_iters=steps)
    return trainer, {
        "kernel": trainer.get_weights()["0.kernel.value"].tolist(),
        "train/loss": history["train/loss"],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fit(folder, SAVED_STEP)
        shutil.copytree(Path(folder, "checkpoints"), HERE / "run" / "checkpoints")
    [checkpoint] = HERE.glob("run/checkpoints/step-*")
    for marker in checkpoint.rglob("commit_success.txt"):  # orbax notes the path in it
        marker.write_text("")
    facts = read_manifest(checkpoint)
    (checkpoint / "manifest.json").unlink()
    seal(checkpoint, facts)
    (HERE / "end.json").write_text(json.dumps(fit(None, 9)[1]) + "\n")
