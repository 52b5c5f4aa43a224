"""The small job on JAX with `fuse`, on NumPy batches."""

import sys
from functools import partial
from itertools import islice

import jax
import keras
import numpy as np
import optax
from flax import nnx
from small import X, Y, flat_step
from timing import REPORT_EVERY, one_core, quiet, report, show, take_turns

from hookcore.backends.jax import Trainer
from hookcore.hooks import BackwardHook, LogHook, LrHook, ModelEmaHook
from hookcore.schedules import cosine

ITERATIONS, ROUNDS, RATE, DECAY, LENGTH = 500, 31, 1e-4, 0.99, 100_000


def make():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, 10, rngs=rngs))


def loss_fn(model, batch):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def plain_loop(optimizer, *, averages, scans=False):
    def update(merge, params, state, batch):
        loss, gradients = jax.value_and_grad(lambda it: loss_fn(merge(it), batch))(params)
        updates, own = optimizer.update(gradients, state[0], params)
        params = optax.apply_updates(params, updates)
        average = optax.incremental_update(params, state[1], 1 - DECAY) if averages else None
        return params, (own, average), loss

    params = nnx.state(make())
    jitted, initial = flat_step(
        make(), (optimizer.init(params), params if averages else None), update
    )

    def loop(batches):
        leaves = initial
        for step, batch in enumerate(batches, 1):
            leaves, loss = jitted(leaves, batch)
            if step % REPORT_EVERY == 0:
                print(float(loss), file=report)

    scan = jax.jit(partial(jax.lax.scan, jitted), donate_argnums=0)

    def scanning(batches):
        """The floor for `fuse=50`: no hook, and no metric but the latest loss."""
        leaves, batches = initial, iter(batches)
        while some := list(islice(batches, REPORT_EVERY)):
            leaves, losses = scan(leaves, tuple(map(np.array, zip(*some, strict=True))))
            print(np.asarray(losses)[-1], file=report)

    return scanning if scans else loop


def with_hookcore(fuse, *hooks):
    trainer = Trainer(make(), optax.adam(RATE), loss_fn, hooks=hooks, fuse=fuse)
    return lambda batches: trainer.fit(batches, max_epochs=1)


class Report(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        print(logs["loss"], file=report)


def with_keras(batches, callbacks=None):
    dense, loss = keras.layers.Dense, keras.losses.SparseCategoricalCrossentropy(True)
    network = keras.Sequential([keras.Input((64,)), dense(64, "tanh"), dense(10)])
    network.compile(keras.optimizers.Adam(RATE), loss, steps_per_execution=50)
    network.fit(
        iter(batches), steps_per_epoch=len(batches), shuffle=False, verbose=0, callbacks=callbacks
    )


def contenders():
    yield (
        "",
        {
            "plain loop": plain_loop(optax.adam(RATE), averages=False),
            "hookcore": with_hookcore(None),
            "hookcore, fuse=10": with_hookcore(10),
            "hookcore, fuse=50": with_hookcore(50),
            "Keras, steps_per_execution=50": partial(with_keras, callbacks=[Report()]),
            "fuse=50, reporting every 500": with_hookcore(50, LogHook(500)),
            "Keras, reporting nothing": with_keras,
            "a plain scan over 50": plain_loop(optax.adam(RATE), averages=False, scans=True),
        },
    )
    schedule = optax.cosine_decay_schedule(RATE, LENGTH)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    hooks = ModelEmaHook(DECAY), LrHook(factor=cosine(LENGTH)), BackwardHook(clip_norm=1.0)
    yield (
        " with EMA, a schedule and clipping",
        {
            "plain loop": plain_loop(optimizer, averages=True),
            "hookcore, fuse=50": with_hookcore(50, *hooks),
            "a plain scan over 50": plain_loop(optimizer, averages=True, scans=True),
        },
    )


if __name__ == "__main__":
    if "two-cores" not in sys.argv:
        one_core()
    jax.config.update("jax_cpu_enable_async_dispatch", "async" in sys.argv)
    quiet()
    for extras, loops in contenders():
        title = f"The small job on NumPy batches{extras} ({' '.join(sys.argv[1:])})"
        show(title, take_turns(loops, (X, Y), ITERATIONS, ROUNDS), digits=3)
