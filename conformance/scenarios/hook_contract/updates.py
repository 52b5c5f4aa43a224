"""Backward and step: accumulation, clipping, skipping and precision."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, NonFiniteError
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    On,
    at_step,
    dot_trainer,
    layers,
    mlp_trainer,
    ones,
    rows,
    samples,
    squared_error,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import BackwardHook


def _losses() -> On:
    return On(after_train_iter=lambda trainer: trainer.metrics.latest("train/loss"))


def _batches() -> list[Any]:
    return list(ArrayLoader(samples(80), 8)) * 5


@scenario
def equals_a_plain_loop(kit: Kit, folder: Path) -> None:
    for kind in ("momentum", "adamw"):
        model, losses = kit.mlp(layers(4, 8, 2)), _losses()
        plain = kit.plain_loop(model, kit.optimizer(model, kind, 0.01), squared_error, _batches())
        mlp_trainer(kit, losses, kind=kind).fit(_batches(), max_epochs=1)
        close(losses.seen, plain, f"the losses with {kind}")


def _adamw_in_numpy(batches: list[Any]) -> list[float]:
    weights = [part.astype(float) for layer in layers(4, 8, 2) for part in layer]
    means, squares = ([np.zeros_like(it) for it in weights] for _ in range(2))
    losses = []
    for t, (x, y) in enumerate(batches, 1):
        hidden = np.tanh(x @ weights[0] + weights[1])
        error = hidden @ weights[2] + weights[3] - y
        losses.append(float(np.mean(error**2)))
        outer = 2 * error / error.size
        inner = outer @ weights[2].T * (1 - hidden**2)
        gradients = [x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]
        for weight, gradient, mean, square in zip(weights, gradients, means, squares, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            direction = mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-8)
            weight -= 0.01 * (direction + 0.01 * weight)
    return losses


@scenario
def the_loss_curve_is_that_of_every_backend(kit: Kit, folder: Path) -> None:
    losses = _losses()
    mlp_trainer(kit, losses).fit(_batches(), max_epochs=4)
    # Half of 2e-5 from one reference puts any two backends within 2e-5 of each other.
    close(losses.seen, _adamw_in_numpy(_batches() * 4), "200 losses", tolerance=0.5e-5)


THREE_FOUR = [np.array([[3.0, 4.0]], np.float32)]


def check_unscaled_and_unclipped(kit: Kit, precision: str) -> None:
    look = On(before_update=lambda it: [it.grad_norm(), *it.gradients()["w"], it.loss_scale])
    backward = BackwardHook(clip_norm=1, loss_scale=1024 if precision == "fp16" else 65536)
    trainer = dot_trainer(kit, backward, look, lr=1.0, w=[0, 0], precision=precision)
    trainer.fit(THREE_FOUR, max_epochs=1)
    close(look.seen, [[5, 3, 4, 1024 if precision == "fp16" else 1]], "what before_update saw")
    close(trainer.get_weights()["w"], [-0.6, -0.8], "w")


@scenario
def before_update_sees_whole_gradients(kit: Kit, folder: Path) -> None:
    check_unscaled_and_unclipped(kit, "fp32")


@scenario
def a_hook_can_skip_an_update(kit: Kit, folder: Path) -> None:
    def skip_if_broken(trainer: BaseTrainer) -> None:
        if not trainer.grad_norm() < 100:
            trainer.skip_update()

    trainer = dot_trainer(kit, On(before_update=skip_if_broken))
    trainer.fit(rows(1, 500, np.nan, 1), max_epochs=1)
    close([trainer.step, trainer.updates, w_of(trainer)], [4, 2, -0.2])


@scenario
def a_nonfinite_loss_names_its_step(kit: Kit, folder: Path) -> None:
    with raises(NonFiniteError, "at step 3"):
        dot_trainer(kit).fit(rows(1, 1, np.nan, 1, 1), max_epochs=1)


@scenario
def a_hook_can_change_batch_and_weights(kit: Kit, folder: Path) -> None:
    doubles = On(before_train_iter=lambda trainer: setattr(trainer, "batch", trainer.batch * 2))
    resets = at_step(1, lambda trainer: trainer.set_weights({"w": np.array([5.0])}))
    looks = On(after_train_iter=lambda it: it.to_numpy(it.model(kit.tensor(ones(1)[0]))).item())
    outputs = On(after_train_iter=lambda trainer: float(trainer.outputs["loss"]))
    dot_trainer(kit, doubles, resets, looks, outputs).fit(ones(3), max_epochs=1)
    close(looks.seen, [5.0, 4.8, 4.6], "what trainer.model computed")
    close(outputs.seen, [0.0, 10.0, 9.6], "trainer.outputs")


def check_half_precision(kit: Kit, precision: str, dtype: str) -> None:
    def loss_fn(model: Any, batch: Any) -> Any:
        found = str(model(batch[0]).dtype).rpartition(".")[2]
        expect(found == dtype, f"the model computed in {found}")
        return squared_error(model, batch)

    backward = BackwardHook(accumulate=2, loss_scale=128 if precision == "fp16" else 65536)
    trainer = mlp_trainer(kit, backward, loss_fn=loss_fn, precision=precision)
    data = _batches(), _batches()[:2]
    history = trainer.fit(*data, max_epochs=2)
    wanted = mlp_trainer(kit, BackwardHook(accumulate=2)).fit(*data, max_epochs=2)
    close(history, wanted, "the history", tolerance=0.01)
    types = {it.dtype.name for it in trainer.get_weights().values()}
    equal(types, {"float32"}, "the weights' types")


@scenario
def bf16(kit: Kit, folder: Path) -> None:
    check_half_precision(kit, "bf16", "bfloat16")
