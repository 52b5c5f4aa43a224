"""Backward and step: accumulation, clipping, skipping and precision."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, NonFiniteError
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    On,
    Stream,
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
from hookcore.conformance._scenario import about, scenario
from hookcore.hooks import BackwardHook, LrHook, ModelEmaHook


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


@about("update")
def a_short_last_window_is_a_full_update(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, BackwardHook(accumulate=4))
    trainer.fit(ones(10), max_epochs=1)
    close([trainer.step, trainer.iters_per_epoch, w_of(trainer)], [3, 3, -0.3])


@about("update")
def accumulation_equals_one_large_batch(kit: Kit, folder: Path) -> None:
    large = mlp_trainer(kit, kind="momentum")
    small = mlp_trainer(kit, BackwardHook(accumulate=3), kind="momentum")
    wanted = large.fit(ArrayLoader(samples(29), 12), max_epochs=2)
    close(small.fit(ArrayLoader(samples(29), 4), max_epochs=2), wanted, "the history")
    close(small.get_weights(), large.get_weights(), "the weights")


def token_loss(model: Any, batch: Any) -> Any:
    return {"loss": model(batch["x"]).mean(), "weight": batch["tokens"].sum()}


def token_batch(gradient: float, tokens: int) -> dict[str, Any]:
    return {"x": rows(gradient)[0], "tokens": np.array([tokens])}


@about("update")
def accumulation_follows_the_weight(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, BackwardHook(accumulate=3), loss_fn=token_loss, lr=1.0, w=[1.0])
    batches = [token_batch(7, 0), token_batch(1, 2), token_batch(3, 8)]
    close(trainer.fit(batches, max_epochs=1), {"train/loss": [2.6]}, "the history")
    close(w_of(trainer), 1 - 2.6, "w")


@about("data")
def streams_that_end_early_or_have_no_length(kit: Kit, folder: Path) -> None:
    class Boastful(Stream):
        def __len__(self) -> int:
            return 10

    for kind, length in ((Stream, None), (Boastful, 4)):
        windows = On(after_train_iter=lambda trainer: len(trainer.batches))
        trainer = dot_trainer(kit, BackwardHook(accumulate=3), windows)
        history = trainer.fit(kind(ones(7)), ones(1), max_epochs=2)
        equal([windows.seen, len(history["val/loss"])], [[3, 3, 1] * 2, 2])
        equal(trainer.iters_per_epoch, length, "iters_per_epoch")


_THREE_FOUR = [np.array([[3.0, 4.0]], np.float32)]


@about("update")
def clipping(kit: Kit, folder: Path) -> None:
    cases: list[tuple[dict[str, Any], list[float]]] = [
        ({"clip_norm": 1}, [0.6, 0.8]),
        ({"clip_norm": 9}, [3, 4]),
        ({"clip_value": 3.5}, [3, 3.5]),
    ]
    for options, applied in cases:
        trainer = dot_trainer(kit, BackwardHook(**options), lr=1.0, w=[0, 0])
        trainer.fit(_THREE_FOUR, max_epochs=1)
        close(-trainer.get_weights()["w"], applied, f"the gradient with {options}")


def _check_unscaled_and_unclipped(kit: Kit, precision: str) -> None:
    look = On(before_update=lambda it: [it.grad_norm(), *it.gradients()["w"], it.loss_scale])
    backward = BackwardHook(clip_norm=1, loss_scale=1024 if precision == "fp16" else 65536)
    trainer = dot_trainer(kit, backward, look, lr=1.0, w=[0, 0], precision=precision)
    trainer.fit(_THREE_FOUR, max_epochs=1)
    close(look.seen, [[5, 3, 4, 1024 if precision == "fp16" else 1]], "what before_update saw")
    close(trainer.get_weights()["w"], [-0.6, -0.8], "w")


@scenario
def before_update_sees_whole_gradients(kit: Kit, folder: Path) -> None:
    _check_unscaled_and_unclipped(kit, "fp32")


@scenario
def a_hook_can_skip_an_update(kit: Kit, folder: Path) -> None:
    def skip_if_broken(trainer: BaseTrainer) -> None:
        if not trainer.grad_norm() < 100:
            trainer.skip_update()

    trainer = dot_trainer(kit, On(before_update=skip_if_broken))
    trainer.fit(rows(1, 500, np.nan, 1), max_epochs=1)
    close([trainer.step, trainer.updates, w_of(trainer)], [4, 2, -0.2])


@about("update")
def schedule_and_ema_wait_for_a_skipped_update(kit: Kit, folder: Path) -> None:
    rates, ema = On(after_train_iter=lambda trainer: trainer.lr), ModelEmaHook(0.5)
    trainer = dot_trainer(
        kit, BackwardHook(skip_nonfinite=True), LrHook(warmup=4), rates, ema, lr=0.4
    )
    trainer.fit(rows(1, np.inf, 1, 1), max_epochs=1)
    close(rates.seen, [0.1, 0.2, 0.2, 0.3], "the rates")
    close([trainer.updates, w_of(trainer)], [3, -0.6])
    close(trainer.to_numpy(ema.weights()), {"w": [-0.1 / 8 - 0.3 / 4 - 0.6 / 2]}, "the average")


@about("update")
def a_skipped_batch_leaves_no_trace_in_batchnorm(kit: Kit, folder: Path) -> None:
    clean = list(ArrayLoader(samples(16), 8))
    spoilt = [clean[0], (clean[0][0] * np.nan, clean[0][1]), clean[1]]
    trainers = [mlp_trainer(kit, BackwardHook(skip_nonfinite=True), batchnorm=True) for _ in "ab"]
    wanted = trainers[0].fit(clean, max_epochs=1)
    equal(trainers[1].fit(spoilt, max_epochs=1), wanted, "the history")
    equal(trainers[1].get_weights(), trainers[0].get_weights(), "the weights")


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


def _check_half_precision(kit: Kit, precision: str, dtype: str) -> None:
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
    _check_half_precision(kit, "bf16", "bfloat16")


@about("update")
def fp16(kit: Kit, folder: Path) -> None:
    _check_half_precision(kit, "fp16", "float16")
    _check_unscaled_and_unclipped(kit, "fp16")


@about("update")
def the_loss_scale_halves_and_grows(kit: Kit, folder: Path) -> None:
    scales = On(after_train_iter=lambda trainer: (trainer.loss_scale, trainer.updates))
    backward = BackwardHook(loss_scale=2.0**17, loss_scale_growth=2)
    model = kit.mlp([(np.zeros((1, 1), "f4"), np.zeros(1, "f4"))])
    optimizer = kit.optimizer(model, "sgd", 0.1)
    options = {"hooks": [backward, scales], "precision": "fp16"}
    trainer = kit.trainer(model, optimizer, lambda model, x: model(x).mean(), **options)
    trainer.fit(ones(5), max_epochs=1)
    # The gradient is 1, and 2**16 is more than fp16 can hold.
    equal(scales.seen, [(2**16, 0), (2**15, 0), (2**15, 1), (2**16, 2), (2**15, 2)])
