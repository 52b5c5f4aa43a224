"""Metrics, evaluation, prediction and the moving average."""

import random
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer
from hookcore._run.run import run_of
from hookcore.conformance._expect import close, equal, expect, warns
from hookcore.conformance._fixtures import (
    On,
    at_step,
    dot_trainer,
    layers,
    logged_rows,
    mlp_trainer,
    ones,
    rows,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import EarlyStopHook, EvalHook, LogHook, ModelEmaHook


@scenario
def means_are_weighted(kit: Kit, folder: Path) -> None:
    def loss_fn(model: Any, batch: Any) -> Any:
        return {"loss": model(batch).mean(), "twice": batch.mean() * 2, "each": model(batch)}

    data = [*rows(1, size=3), *rows(5), *rows(2, size=4)]
    trainer = dot_trainer(kit, loss_fn=loss_fn, lr=0.0, w=[1.0])
    history = trainer.fit(data, data[:2], max_epochs=1)
    close(history, {"train/loss": [2], "train/twice": [4], "val/loss": [2], "val/twice": [4]})
    metrics = trainer.metrics
    found = metrics.latest("train/loss"), metrics.window_mean("train/loss", 2)
    close([*found, metrics.overall_mean("train/twice")], [2, 2.6, 4], "latest, window, overall")


@scenario
def metrics_are_read_only_when_needed(kit: Kit, folder: Path) -> None:
    def watch(trainer: BaseTrainer) -> None:
        tensors: Any = run_of(trainer).state.engine.tensors
        read = tensors.read
        tensors.read = lambda rows: (steps.add(trainer.step), read(rows))[1]  # type: ignore[func-returns-value]

    steps: set[int] = set()
    logs = On(after_init=watch, after_train_iter=lambda it: it.log({"own": it.outputs["loss"]}))
    dot_trainer(kit, logs).fit(ones(100), max_epochs=1)
    equal(steps, {50, 100}, "the steps at which the device was read")


@scenario
def the_log_has_one_row_for_each_step(kit: Kit, folder: Path) -> None:
    logs = On(after_train_epoch=lambda trainer: trainer.log({"own": kit.tensor(np.float32(7))}))
    trainer = dot_trainer(kit, LogHook(2), logs, lr=0.5, work_dir=folder)
    trainer.fit(ones(4), ones(1), max_iters=5)
    wanted = [
        {"step": 2, "epoch": 0, "train/loss": -0.25, "lr": 0.5},
        {"step": 4, "epoch": 0, "train/loss": -1.25, "lr": 0.5, "own": 7, "val/loss": -2},
        {"step": 5, "epoch": 1, "train/loss": -2, "lr": 0.5, "val/loss": -2.5},
    ]
    equal(logged_rows(folder), wanted, "metrics.jsonl")


@scenario
def evaluation_leaves_training_untouched(kit: Kit, folder: Path) -> None:
    def run(val_data: Any) -> Any:
        draws = On(after_iter=lambda it: (it.mode, random.random(), np.random.random()))
        trainer = mlp_trainer(kit, EvalHook(1), draws, dropout=0.5, batchnorm=True)
        trainer.fit(ArrayLoader(samples(12), 4), val_data, max_epochs=1)
        return trainer.get_weights(), [it for it in draws.seen if it[0] == "train"]

    equal(run(ArrayLoader(samples(4, seed=5), 4)), run(None), "the weights and draws")


@scenario
def predictions_come_in_order_without_dropout(kit: Kit, folder: Path) -> None:
    x, y = samples(10)
    trainer = mlp_trainer(kit, dropout=0.5)
    (first, first_bias), (last, last_bias) = layers(4, 8, 2)
    wanted = np.tanh(x @ first + first_bias) @ last + last_bias
    close(np.concatenate(trainer.predict(ArrayLoader((x, y), 4))), wanted, "the predictions")
    close(trainer.evaluate(ArrayLoader((x, y), 3)), {"val/loss": ((wanted - y) ** 2).mean()})


@scenario
def a_hook_can_evaluate_other_data(kit: Kit, folder: Path) -> None:
    other = On(after_train_epoch=lambda trainer: trainer.evaluate(rows(2), name="other"))
    starts = On(before_run=lambda trainer: trainer.task)
    history = dot_trainer(kit, other, starts).fit(ones(1), ones(1), max_epochs=2)
    close(history, {"train/loss": [0, -0.1], "other/loss": [-0.2, -0.4], "val/loss": [-0.1, -0.2]})
    equal(starts.seen, ["fit"], "the tasks that before_run saw")


@scenario
def ema_is_evaluated_and_training_goes_on_without_it(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, ModelEmaHook(0.5), EvalHook(2), lr=1.0)
    history = trainer.fit(rows(-1, -1, -1), ones(1), max_epochs=1)
    close([*history["val/loss"], w_of(trainer)], [1.25, 2.125, 3])
    close(trainer.evaluate(ones(1)), {"val/loss": 2.125}, "an evaluation after fit")
    trainer.set_weights({"w": np.array([9.0])})
    close(trainer.evaluate(ones(1)), {"val/loss": 9}, "an evaluation of new weights")


@scenario
def restore_best_restores_the_average_that_scored(kit: Kit, folder: Path) -> None:
    stop = EarlyStopHook("val/loss", "min", patience=1, restore_best=True)
    trainer = dot_trainer(kit, ModelEmaHook(0.5), stop, lr=1.0)
    trainer.fit(rows(-1), ones(1), max_epochs=5)
    close([trainer.step, w_of(trainer), trainer.evaluate(ones(1))["val/loss"]], [2, 0.5, 0.5])


@scenario
def ema_follows_batchnorm(kit: Kit, folder: Path) -> None:
    x, y = samples(64)
    for buffers in ("copy", "average"):
        ema = ModelEmaHook(0.9, buffers=buffers)
        trainer: BaseTrainer = mlp_trainer(kit, ema, batchnorm=True)
        trainer.fit([(x + 5, y)] * 200, max_epochs=1)
        averaged, raw = trainer.to_numpy(ema.weights()), trainer.get_weights()
        [mean] = [it for name, it in averaged.items() if name.endswith("mean")]
        close(mean, x.mean(0) + 5, "the running mean", tolerance=1e-3)
        for name, value in raw.items():
            expect(averaged[name].dtype == value.dtype, f"{name} became {averaged[name].dtype}")


@scenario
def a_hooks_other_data_does_not_reach_the_monitors(kit: Kit, folder: Path) -> None:
    """The validation loss falls with `w`, and that of the hook's data rises."""
    test = at_step(2, lambda it: it.evaluate(rows(-1)))
    trainer = dot_trainer(kit, test, EarlyStopHook("val/loss", "min", 1))
    with warns("logged as other-val"):
        history = trainer.fit(ones(1), ones(1), max_epochs=3)
    close([*history["val/loss"], *history["other-val/loss"]], [-0.1, -0.2, -0.3, 0.2])
