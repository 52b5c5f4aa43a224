"""Models and data for the tests of Keras. As a script: one run that may kill itself."""

import os
import signal
import sys

import keras
import numpy as np

from hookcore import Hook
from hookcore.backends.keras import HookCallback
from hookcore.hooks import CheckpointHook, LrHook, ModelEmaHook

X = np.random.default_rng(0).normal(size=(44, 4)).astype("f4")
Y = (X[:, 0] + X[:, 1] > 0).astype("i4")
KINDS = ("arrays", "dataset", "loader", "steps", "generator")


class Shuffling(keras.utils.PyDataset):
    """It rearranges itself between epochs and adds noise, both from NumPy's global generator."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(len(X))

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        return X[rows] + np.random.normal(0, 0.1, X[rows].shape).astype("f4"), Y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def endless():
    draw = np.random.default_rng(1)
    while True:
        rows = draw.integers(len(X), size=8)
        yield X[rows], Y[rows]


def data(kind):
    """Arguments of `fit`, for six steps an epoch, or four with `steps_per_epoch`."""
    if kind == "loader":
        from torch.utils.data import DataLoader

        loader = DataLoader(list(zip(X, Y, strict=True)), 8, shuffle=True)
        return {"x": loader, "shuffle": False, "validation_data": DataLoader(loader.dataset, 16)}
    return {"validation_data": (X[:20], Y[:20])} | {
        "arrays": {"x": X, "y": Y, "batch_size": 8},
        "dataset": {"x": Shuffling()},
        "steps": {"x": X, "y": Y, "batch_size": 4, "steps_per_epoch": 4},
        "generator": {"x": endless(), "steps_per_epoch": 4, "shuffle": False},
    }[kind]


def network(optimizer=None, **options):
    import torch

    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    layers = keras.layers
    hidden = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(2)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or keras.optimizers.Adam(0.01), loss, metrics=["accuracy"], **options)
    return model


def line(optimizer=None, **options):
    """One weight at 0. On `ones`, its gradient is 1 and its loss is the weight itself."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="line")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(optimizer or keras.optimizers.SGD(0.1), lambda y, y_pred: y_pred, **options)
    return model


def ones(count):
    return {"x": np.ones((count, 1), "f4"), "y": np.ones((count, 1), "f4"), "batch_size": 1}


def w_of(model):
    return model.get_weights()[0].item()


def bits(model):
    return [it.tobytes() for it in model.get_weights()]


class EndAt(Hook):
    def __init__(self, step, end):
        super().__init__()
        self.step, self.end = step, end

    def before_train_iter(self, trainer):
        if trainer.step == self.step:
            self.end()


def long_run(kind, work_dir, *more):
    """With callbacks of Keras' that have state, and that compound the rate each epoch."""
    model = network()
    hooks = [CheckpointHook(1, background=False), ModelEmaHook(0.8), LrHook(warmup=5), *more]
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        HookCallback(hooks, work_dir=work_dir),
        keras.callbacks.ReduceLROnPlateau("val_loss", 0.5, patience=1, min_delta=10),
    ]
    history = model.fit(**data(kind), epochs=4, verbose=0, callbacks=callbacks)
    return model, history.history


if __name__ == "__main__":
    kind, work_dir, step = sys.argv[1:]
    long_run(kind, work_dir, EndAt(int(step), lambda: os.kill(os.getpid(), signal.SIGKILL)))
