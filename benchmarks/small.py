"""The loop's own cost: a 64-64-10 tanh MLP, Adam, and batches of 32 already on the device."""

import logging
import sys
import tempfile
from functools import partial

import numpy as np
from timing import REPORT_EVERY, one_core, quiet, report, show, take_turns

from hookcore.hooks import LogHook

X = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)
Y = np.arange(32) % 10


def with_hookcore(make_trainer):
    """With the default hooks; and with few reports, which shows what they cost."""
    trainers = {
        "hookcore": make_trainer(),
        "hookcore, reporting every 1,000": make_trainer(hooks=[LogHook(1000)]),
    }
    return {name: partial(it.fit, max_epochs=1) for name, it in trainers.items()}


def on_torch():
    import ignite.engine
    import lightning
    import mmengine.model
    import mmengine.runner
    import torch
    from torch import nn

    from hookcore.backends.torch import Trainer

    def make():
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
        return model, torch.optim.Adam(model.parameters(), 1e-4)

    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def plain(batches):
        model, optimizer = make()
        for step, batch in enumerate(batches, 1):
            optimizer.zero_grad()
            loss = loss_fn(model, batch)
            loss.backward()
            optimizer.step()
            if step % REPORT_EVERY == 0:
                print(loss.item(), file=report)

    def with_ignite(batches):
        model, optimizer = make()

        def step(engine, batch):
            optimizer.zero_grad()
            loss = loss_fn(model, batch)
            loss.backward()
            optimizer.step()
            return loss

        engine = ignite.engine.Engine(step)
        event = ignite.engine.Events.ITERATION_COMPLETED(every=REPORT_EVERY)
        engine.add_event_handler(event, lambda it: print(it.state.output.item(), file=report))
        engine.run(batches)

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = make()

        def training_step(self, batch, index):
            loss = loss_fn(self.model, batch)
            if (index + 1) % REPORT_EVERY == 0:
                print(loss.item(), file=report)
            return loss

        def configure_optimizers(self):
            return self.optimizer

    def with_lightning(batches):
        off = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        lightning.Trainer(max_epochs=1, accelerator="cpu", **off).fit(Lit(), batches)

    class Wrapped(mmengine.model.BaseModel):
        def __init__(self):
            super().__init__()
            self.model = make()[0]

        def forward(self, x, y, mode):
            return {"loss": loss_fn(self.model, (x, y))}

    def with_mmengine(batches):
        batches.dataset = range(len(batches))
        with tempfile.TemporaryDirectory() as folder:
            mmengine.runner.Runner(
                Wrapped(),
                folder,
                train_dataloader=batches,
                train_cfg={"by_epoch": True, "max_epochs": 1},
                optim_wrapper={"optimizer": {"type": "Adam", "lr": 1e-4}},
                default_hooks={
                    "logger": {"type": "LoggerHook", "interval": REPORT_EVERY},
                    "checkpoint": None,
                },
                log_level="ERROR",
            ).train()

    ours = {
        "plain loop": plain,
        **with_hookcore(lambda **options: Trainer(*make(), loss_fn, **options)),
    }
    peers = {"Ignite": with_ignite, "MMEngine": with_mmengine, "Lightning": with_lightning}
    return (torch.tensor(X), torch.tensor(Y)), ours | peers


def on_paddle():
    import paddle
    from paddle import nn

    from hookcore.backends.paddle import Trainer

    def make():
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
        return model, paddle.optimizer.Adam(1e-4, parameters=model.parameters())

    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def plain(batches):
        model, optimizer = make()
        for step, batch in enumerate(batches, 1):
            loss = loss_fn(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            if step % REPORT_EVERY == 0:
                print(loss.item(), file=report)

    class Report(paddle.callbacks.Callback):
        def on_train_batch_end(self, step, logs=None):
            if (step + 1) % REPORT_EVERY == 0:
                print(logs["loss"], file=report)

    def with_model_fit(batches):
        network, optimizer = make()
        model = paddle.Model(network)
        model.prepare(optimizer, nn.CrossEntropyLoss())
        model.fit(batches, verbose=0, callbacks=[Report()])

    ours = {
        "plain loop": plain,
        **with_hookcore(lambda **options: Trainer(*make(), loss_fn, **options)),
    }
    return (paddle.to_tensor(X), paddle.to_tensor(Y)), ours | {"Model.fit": with_model_fit}


def flat_step(model, optimizer, update):
    """`update(model, optimizer state, ...)` as one jax.jit over flat, donated leaves."""
    import jax
    from flax import nnx

    graph, params = nnx.split(model)
    leaves, tree = jax.tree.flatten((params, optimizer))

    def step(leaves, *arguments):
        *state, loss = update(lambda it: nnx.merge(graph, it), *tree.unflatten(leaves), *arguments)
        return jax.tree.leaves(state), loss

    return jax.jit(step, donate_argnums=0), [leaf.copy() for leaf in leaves]


def on_jax():
    import jax
    import keras
    import optax
    from flax import nnx

    from hookcore.backends.jax import Trainer

    # JAX's default runs each step on a second thread, which here must share the one core.
    jax.config.update("jax_cpu_enable_async_dispatch", "async" in sys.argv)
    adam = optax.adam(1e-4)

    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(64, 64, rngs=rngs), nnx.tanh, nnx.Linear(64, 10, rngs=rngs)
        )

    def loss_fn(model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    def update(merge, params, state, batch):
        loss, gradients = jax.value_and_grad(lambda it: loss_fn(merge(it), batch))(params)
        updates, state = adam.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    jitted, initial = flat_step(make(), adam.init(nnx.state(make())), update)

    def plain(batches):
        leaves = initial
        for step, batch in enumerate(batches, 1):
            leaves, loss = jitted(leaves, batch)
            if step % REPORT_EVERY == 0:
                print(float(loss), file=report)

    @nnx.jit
    def nnx_step(model, optimizer, batch):
        loss, gradients = nnx.value_and_grad(loss_fn)(model, batch)
        optimizer.update(model, gradients)
        return loss

    def with_nnx_jit(batches):
        model = make()
        optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
        for step, batch in enumerate(batches, 1):
            loss = nnx_step(model, optimizer, batch)
            if step % REPORT_EVERY == 0:
                print(float(loss), file=report)

    dense = keras.layers.Dense
    network = keras.Sequential([keras.Input((64,)), dense(64, "tanh"), dense(10)])
    network.compile(keras.optimizers.Adam(1e-4), keras.losses.SparseCategoricalCrossentropy(True))

    def with_keras(batches):
        network.fit(iter(batches), steps_per_epoch=len(batches), shuffle=False, verbose=0)

    ours = {
        "plain loop": plain,
        **with_hookcore(lambda **options: Trainer(make(), adam, loss_fn, **options)),
    }
    return (
        (jax.numpy.array(X), jax.numpy.array(Y)),
        ours | {"Keras": with_keras, "nnx.jit": with_nnx_jit},
    )


if __name__ == "__main__":
    if "two-cores" not in sys.argv:
        one_core()
    batch, loops = globals()[f"on_{sys.argv[1]}"]()
    quiet()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    show(
        f"The small job on {' '.join(sys.argv[1:])}",
        take_turns(loops, batch, 100, 11, 10),
        digits=3,
    )
