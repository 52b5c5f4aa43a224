"""Run by test_jax_processes.py as two processes of two CPU devices each."""

import gc
import sys
import time
import warnings

import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from hookcore import ArrayLoader, HookcoreWarning
from hookcore.backends.jax import Trainer
from hookcore.backends.jax._writer import JaxWriter
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On
from hookcore.hooks import MetricHook, ModelEmaHook

warnings.simplefilter("error", HookcoreWarning)
folder, delay = sys.argv[1], float(sys.argv[2])
rank = load_kit("jax").join_ranks()
devices = np.array(jax.devices())
time.sleep(delay * (rank == 0))

X = np.random.default_rng(0).normal(size=(24, 4)).astype("f4")
W = np.arange(32, dtype="f4").reshape(4, 8) / 32


def loss_fn(params, x):
    each = ((x @ params["w"]) ** 2).mean(1)
    return {"loss": each.mean(), "each": each, "first": x[:, 0]}


def by_arithmetic(epochs):
    w, average, trace = W, W, 0
    for x in np.split(X, 3) * epochs:
        trace = 0.9 * trace + 2 * x.T @ (x @ w) / (len(x) * 8)
        w = w - 0.1 * trace
        average = (average + w) / 2
    return w, ((X[:10] @ average) ** 2).mean(1)


def train(mesh, spec, epochs, *hooks, **options):
    w = jax.make_array_from_callback(W.shape, NamedSharding(mesh, spec), W.__getitem__)
    both = MetricHook(np.sum, "first", name="sum", modes=("train", "val"))
    hooks = [ModelEmaHook(0.5), both, *hooks]
    trainer = Trainer({"w": w}, optax.sgd(0.1, 0.9), loss_fn, hooks=hooks, device=mesh, **options)
    history = trainer.fit(ArrayLoader(X, 4), ArrayLoader(X[:10], 4), max_epochs=epochs)
    w, losses = by_arithmetic(epochs)
    found = [history[name][-1] for name in ("val/loss", "val/sum", "train/sum")]
    close(found, [losses.mean(), X[:10, 0].sum(), X[:, 0].sum()], tolerance=1e-5)
    close(trainer.get_weights()["w"], w, tolerance=1e-5)
    close(trainer.norms("weights")["w"], np.linalg.norm(w), tolerance=1e-5)
    predicted = trainer.predict(ArrayLoader(X[:10], 4), lambda *it: loss_fn(*it)["each"])
    close(np.concatenate(predicted), losses, tolerance=1e-5)


def whole_copies(trainer):
    arrays = [it for it in jax.live_arrays() if it.shape == W.shape]
    return sum(it.addressable_shards[0].data.shape == W.shape for it in arrays)


scattered = Mesh(devices[[0, 2, 1, 3]], ("data",))
train(scattered, PartitionSpec(), 1)
print("scattered")

explicit = Mesh(devices, ("data",), (AxisType.Explicit,))
with jax.set_mesh(explicit):
    train(explicit, PartitionSpec(), 1)
print("explicit")

gc.collect()
copies = On(after_val_iter=whole_copies, after_resume=whole_copies)


def counted(*arguments, snapshot=JaxWriter.snapshot, **options):
    before = sum(it.shape == W.shape for it in jax.live_arrays())
    pending = snapshot(*arguments, **options)
    added.append(sum(it.shape == W.shape for it in jax.live_arrays()) - before)
    return pending


added, JaxWriter.snapshot = [], counted
train(scattered, PartitionSpec(None, "data"), 1, copies, work_dir=folder)
equal(max(added), 0, "the arrays that a sharded save keeps on the devices")
print("sharded")


def own_size(array):
    return sum(shard.data.size for shard in array.addressable_shards)


def watched(*arguments, read=JaxWriter._restore):
    arrays = read(*arguments)
    held.extend(own_size(it) for it in arrays.values() if it.shape == W.shape)
    return arrays


held, JaxWriter._restore = [], watched
train(scattered, PartitionSpec(None, "data"), 2, copies, work_dir=folder)
equal(held, [W.size // 2] * 3, "what this process has read of the weight, its trace and average")
equal(set(copies.seen), {0}, "the whole copies of the weight on a device")
print("resumed")
