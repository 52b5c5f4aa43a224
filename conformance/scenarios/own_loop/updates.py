"""Backward and step: accumulation, clipping, skipping and precision."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import (
    On,
    Stream,
    dot_trainer,
    mlp_trainer,
    ones,
    rows,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.updates import (
    THREE_FOUR,
    check_half_precision,
    check_unscaled_and_unclipped,
)
from hookcore.hooks import BackwardHook, LrHook, ModelEmaHook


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


@about("update")
def clipping(kit: Kit, folder: Path) -> None:
    cases: list[tuple[dict[str, Any], list[float]]] = [
        ({"clip_norm": 1}, [0.6, 0.8]),
        ({"clip_norm": 9}, [3, 4]),
        ({"clip_value": 3.5}, [3, 3.5]),
    ]
    for options, applied in cases:
        trainer = dot_trainer(kit, BackwardHook(**options), lr=1.0, w=[0, 0])
        trainer.fit(THREE_FOUR, max_epochs=1)
        close(-trainer.get_weights()["w"], applied, f"the gradient with {options}")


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


@about("update")
def fp16(kit: Kit, folder: Path) -> None:
    check_half_precision(kit, "fp16", "float16")
    check_unscaled_and_unclipped(kit, "fp16")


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
