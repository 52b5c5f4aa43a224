"""Train on the digits data with any backend, and the same custom hook on each.

It needs scikit-learn.

python examples/digits.py torch paddle jax
"""

import argparse
import sys

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from hookcore import ArrayLoader, Hook, schedules
from hookcore.hooks import BackwardHook, EvalHook, LogHook, LrHook


class WeightDrift(Hook):
    """Logs how far the weights have moved from where they began. It knows no framework."""

    def before_run(self, trainer):
        if trainer.task == "fit":
            self.start = trainer.get_weights()

    def after_train_epoch(self, trainer):
        if self.every_n_epochs(trainer, 5):
            moved = [now - self.start[name] for name, now in trainer.get_weights().items()]
            trainer.log({"drift": np.sqrt(sum(np.square(it).sum() for it in moved))})

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


def on_torch():
    import torch
    from torch import nn

    from hookcore.backends.torch import Trainer

    def loss_fn(model, batch):
        x, y = batch
        logits = model(x)
        accuracy = (logits.argmax(1) == y).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, y), "acc": accuracy}

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    return Trainer, model, torch.optim.AdamW(model.parameters(), 1e-2), loss_fn


def on_paddle():
    # First, so that Paddle loads without its advice on compiling C++ extensions.
    from hookcore.backends.paddle import Trainer

    # isort: split
    import paddle
    from paddle import nn

    def loss_fn(model, batch):
        x, y = batch
        logits = model(x)
        accuracy = (logits.argmax(1) == y).astype("float32").mean()
        return {"loss": nn.functional.cross_entropy(logits, y), "acc": accuracy}

    paddle.seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    return Trainer, model, paddle.optimizer.AdamW(1e-2, parameters=model.parameters()), loss_fn


def on_jax():
    import optax
    from flax import nnx

    from hookcore.backends.jax import Trainer

    def loss_fn(model, batch):
        x, y = batch
        logits = model(x)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return {"loss": loss, "acc": (logits.argmax(1) == y).mean()}

    rngs = nnx.Rngs(0)
    first, last = nnx.Linear(64, 128, rngs=rngs), nnx.Linear(128, 10, rngs=rngs)
    model = nnx.Sequential(first, nnx.relu, nnx.Dropout(0.1, rngs=rngs), last)
    return Trainer, model, optax.adamw(1e-2), loss_fn


BACKENDS = {"torch": on_torch, "paddle": on_paddle, "jax": on_jax}


def load_data():
    """Loaders for training and for the held-out fifth of the images."""
    x, y = load_digits(return_X_y=True)
    x, val_x, y, val_y = train_test_split(x / 16, y, test_size=0.2, random_state=0, stratify=y)
    return ArrayLoader((x, y), 32, shuffle=True), ArrayLoader((val_x, val_y), 128)


def make_trainer(backend, work_dir=None, hooks=()):
    trainer_class, model, optimizer, loss_fn = BACKENDS[backend]()
    return trainer_class(model, optimizer, loss_fn, hooks=hooks, work_dir=work_dir, seed=0)


def main(backends, work_dir=None):
    accuracies = {}
    for backend in backends:
        hooks = [
            WeightDrift(),
            BackwardHook(clip_norm=1.0),
            LrHook(factor=schedules.cosine(), warmup=20),
            EvalHook("5 epochs"),
            LogHook("5 epochs"),
        ]
        trainer = make_trainer(backend, work_dir and f"{work_dir}/{backend}", hooks)
        history = trainer.fit(*load_data(), max_epochs=15)
        accuracy = accuracies[backend] = history["val/acc"][-1]
        print(f"{backend}: {accuracy:.1%} on held-out images; drift {history['drift'][-1]:.1f}")
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", choices=BACKENDS)
    parser.add_argument("--work-dir", help="where to keep logs and checkpoints")
    if min(main(**vars(parser.parse_args())).values()) < 0.95:
        sys.exit("A backend stayed below 95%.")
