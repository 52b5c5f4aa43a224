"""One hook, unchanged, in eight training loops.

python examples/eight_loops.py               # all eight
python examples/eight_loops.py lightning jax

Each loop fits the same line with the same batches, so the hook stops each at the same step.
"""

import argparse
import os
import subprocess
import sys
import tempfile

import numpy as np

from hookcore import ArrayLoader, Hook


class StopAtTarget(Hook):
    """Stops once the mean loss of the latest steps is low enough."""

    def after_train_iter(self, trainer):
        if self.every_n_iters(trainer, 2) and trainer.metrics.window_mean("train/loss", 2) < 1e-3:
            trainer.request_stop("the loss has reached its target")


X = np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
Y = X @ np.array([[2], [-1]], "float32")
BATCH, RATE, EPOCHS = 16, 0.1, 50


def squared_error(model, batch):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


def torch_parts():
    import torch

    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), RATE)


def paddle_parts():
    import paddle

    class Points(paddle.io.Dataset):
        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return X[index], Y[index]

    model = paddle.nn.Linear(2, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
    return model, paddle.optimizer.SGD(RATE, model.parameters()), Points()


# hookcore's own Trainer, on each framework


def fit(trainer):
    trainer.fit(ArrayLoader((X, Y), BATCH), max_epochs=EPOCHS)
    return trainer


def in_torch(hooks):
    from hookcore.backends.torch import Trainer

    return fit(Trainer(*torch_parts(), squared_error, hooks=hooks))


def in_paddle(hooks):
    from hookcore.backends.paddle import Trainer

    return fit(Trainer(*paddle_parts()[:2], squared_error, hooks=hooks))


def in_jax(hooks):
    import optax
    from flax import nnx

    from hookcore.backends.jax import Trainer

    model = nnx.Linear(2, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    return fit(Trainer(model, optax.sgd(RATE), squared_error, hooks=hooks))


# Other trainers, each with one callback more


def in_lightning(hooks):
    import lightning
    import torch

    from hookcore.backends.torch.lightning import HookCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = torch_parts()

        def training_step(self, batch):
            return squared_error(self.model, batch)

        def configure_optimizers(self):
            return self.optimizer

    callback = HookCallback(hooks)
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    host = lightning.Trainer(
        max_epochs=EPOCHS, devices=1, callbacks=[callback], **dict.fromkeys(off, False)
    )
    host.fit(Module(), torch.utils.data.DataLoader(list(zip(X, Y, strict=True)), BATCH))
    return callback.trainer


def in_transformers(hooks):
    import torch
    import transformers

    from hookcore.backends.torch.transformers import HookCallback

    class Model(torch.nn.Sequential):
        def forward(self, x, labels):
            return {"loss": squared_error(self[0], (x, labels))}

    model, optimizer = torch_parts()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            max_grad_norm=0,
            use_cpu=True,
        )
        data = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
        host = transformers.Trainer(
            Model(model), arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        host.remove_callback(transformers.ProgressCallback)
        callback = HookCallback(hooks).attach(host)
        host.train()
    return callback.trainer


def in_paddle_fit(hooks):
    import paddle

    from hookcore.backends.paddle import HookCallback

    network, optimizer, data = paddle_parts()
    host, callback = paddle.Model(network), HookCallback(hooks)
    host.prepare(optimizer, paddle.nn.MSELoss())
    host.fit(data, batch_size=BATCH, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[callback])
    return callback.trainer


def in_paddle_engine(hooks):
    os.environ["FLAGS_enable_pir_api"] = "0"  # noqa: SIM112 - before Paddle is imported
    import paddle
    from paddle.distributed.auto_parallel.static.cluster import Cluster
    from paddle.distributed.fleet import auto

    from hookcore.backends.paddle import HookCallback

    paddle.enable_static()
    cluster = Cluster()
    cluster.gen_default_config_cluster(node_count=1, device_count=1)
    network, optimizer, data = paddle_parts()
    host = auto.Engine(network, paddle.nn.MSELoss(), optimizer, cluster=cluster)
    callback = HookCallback(hooks)
    host.fit(data, batch_size=BATCH, epochs=EPOCHS, verbose=0, callbacks=[callback])
    return callback.trainer


def in_keras(hooks):
    os.environ.setdefault("KERAS_BACKEND", "jax")  # or "torch"
    import keras

    from hookcore.backends.keras import HookCallback

    host = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    host.compile(keras.optimizers.SGD(RATE), "mse")
    callback = HookCallback(hooks)
    host.fit(X, Y, BATCH, EPOCHS, shuffle=False, verbose=0, callbacks=[callback])
    return callback.trainer


LOOPS = {
    "torch": in_torch,
    "paddle": in_paddle,
    "jax": in_jax,
    "lightning": in_lightning,
    "transformers": in_transformers,
    "keras": in_keras,
    "paddle-fit": in_paddle_fit,
    "paddle-engine": in_paddle_engine,
}


def main(loops):
    for name in loops:
        if name == "paddle-engine" and len(loops) > 1:  # its static mode is for a whole process
            subprocess.run([sys.executable, __file__, name], check=True)
            continue
        trainer = LOOPS[name]([StopAtTarget()])
        [weights] = trainer.get_weights().values()
        line = ", ".join(f"{it:.4f}" for it in weights.ravel())
        print(f"{name:>13}: {trainer.stop_reason} at step {trainer.step}, on {line}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", metavar="LOOP", help=f"any of {', '.join(LOOPS)}")
    chosen = parser.parse_args().loops or list(LOOPS)
    if unknown := [it for it in chosen if it not in LOOPS]:
        parser.error(f"there is no loop {unknown[0]!r}. There are: {', '.join(LOOPS)}")
    main(chosen)
