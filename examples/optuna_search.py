"""Search for a digit classifier's settings with Optuna, which stops the poor trials early.

It needs scikit-learn and the extra `optuna`. Start it again, and it adds trials to the same study.

python examples/optuna_search.py runs/search
"""

import argparse
from functools import partial
from pathlib import Path

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn

from hookcore import ArrayLoader
from hookcore.backends.torch import Trainer
from hookcore.hooks import OptunaHook


def loss_fn(model, batch):
    logits = model(batch[0])
    accuracy = (logits.argmax(1) == batch[1]).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, batch[1]), "accuracy": accuracy}


def objective(trial, folder, epochs):
    lr = trial.suggest_float("lr", 1e-5, 1e-1, log=True)
    width = trial.suggest_int("width", 8, 128, log=True)
    batch_size = trial.suggest_categorical("batch_size", [32, 64, 128])

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    trainer = Trainer(
        model,
        torch.optim.AdamW(model.parameters(), lr),
        loss_fn,
        hooks=[OptunaHook(trial, "val/accuracy")],
        work_dir=folder / f"trial-{trial.number}",
        config=trial.params,
        seed=0,
    )
    x, y = load_digits(return_X_y=True)
    train_data = ArrayLoader((x[:1500] / 16, y[:1500]), batch_size, shuffle=True)
    history = trainer.fit(
        train_data, ArrayLoader((x[1500:] / 16, y[1500:]), 300), max_epochs=epochs
    )
    return history["val/accuracy"][-1]


def main(folder, trials=20, epochs=10):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    study = optuna.create_study(
        storage=f"sqlite:///{folder / 'study.db'}",
        study_name="digits",
        load_if_exists=True,
        direction="maximize",
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
    )
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
    study.optimize(partial(objective, folder=folder, epochs=epochs), trials)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"Accuracy {study.best_value:.3f} with {study.best_params}; {len(pruned)} trials pruned.")
    return study


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--trials", type=int, default=20)
    main(**vars(parser.parse_args()))
