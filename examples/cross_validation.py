"""A cross-validation in one folder tree. Started again, it goes on with the fold that was cut.

It needs scikit-learn.

python examples/cross_validation.py runs/folds
hookcore report runs/folds/*
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedKFold

from hookcore import ArrayLoader
from hookcore.backends.torch import Trainer
from hookcore.hooks import CheckpointHook, EarlyStopHook, MetricHook


def loss_fn(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": torch.nn.functional.cross_entropy(logits, y), "y": y, "guess": logits.argmax(1)}


def macro_f1(y, guess):
    return f1_score(y, guess, average="macro")


def main(root, folds=5, epochs=30, lr=0.01):
    x, y = load_digits(return_X_y=True)
    scores = []
    for fold, (train, val) in enumerate(StratifiedKFold(folds).split(x, y)):
        torch.manual_seed(fold)
        model = torch.nn.Sequential(
            torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
        )
        trainer = Trainer(
            model,
            torch.optim.AdamW(model.parameters(), lr),
            loss_fn,
            hooks=[
                MetricHook(macro_f1, ("y", "guess"), name="f1"),
                EarlyStopHook("val/f1", "max", patience=5),
                CheckpointHook(keep=1, monitor="val/f1", mode="max"),
            ],
            work_dir=Path(root, f"fold-{fold}"),
            # Another split or rate in the same tree is refused, not answered with these models.
            config={"fold": fold, "folds": folds, "lr": lr},
        )
        val_data = ArrayLoader((x[val] / 16, y[val]), 256)
        trainer.fit(
            ArrayLoader((x[train] / 16, y[train]), 64, shuffle=True), val_data, max_epochs=epochs
        )
        trainer.load_weights(trainer.work_dir, best=True)
        scores.append(trainer.evaluate(val_data)["val/f1"])
    print(f"F1 at each fold's best epoch: {np.mean(scores):.3f} +- {np.std(scores):.3f}")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--folds", type=int, default=5)
    main(**vars(parser.parse_args()))
