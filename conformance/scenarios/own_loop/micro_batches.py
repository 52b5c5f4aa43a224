"""A batch that is computed in parts makes the whole batch's update."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, ConfigError
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    crash_after,
    dot_trainer,
    mlp_trainer,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook, CheckpointHook, MetricHook

_X = np.arange(1, 24, dtype="f4")[:, None] / 8
_TOKENS = np.array([0, 0, 0, 5, 1, 2, 1] * 3 + [3, 1], "f4")
"""The first part of a batch of seven has nothing to learn from."""


def _by_hand(width: int) -> list[float]:
    """`w` after an epoch with so many samples in an update, and the loss on all of them then."""
    x, w = _X[:, 0], 0.0
    for at in range(0, len(x), width):
        w -= 0.1 * np.average(x[at : at + width], weights=_TOKENS[at : at + width])
    return [w, w * np.average(x, weights=_TOKENS)]


def _fit(
    kit: Kit, rank: int, micro_batch: int | str, accumulate: int = 1, is_alone: bool = False
) -> Any:
    computed: list[int] = []

    def loss_fn(model: Any, batch: Any) -> Any:
        x, tokens = batch["x"], batch["tokens"]
        computed.append(x.shape[0])
        loss = (model(x) * tokens).sum() / tokens.sum()
        return {"loss": loss, "weight": tokens.sum(), "x": x[:, 0]}

    def look(trainer: Any) -> None:
        batch, outputs = trainer.to_numpy([trainer.batch, trainer.outputs])
        close(outputs["x"], batch["x"][:, 0], "what a hook sees")
        if is_alone:
            close(outputs["weight"], batch["tokens"].sum(), "the weight")

    hooks = [BackwardHook(accumulate, micro_batch=micro_batch), On(after_val_iter=look)]
    hooks += [MetricHook(np.sum, "x", name="sum", modes=("train", "val"))]
    hooks += [On(after_train_iter=look)] * is_alone  # JAX's outputs span the processes
    trainer = dot_trainer(kit, *hooks, loss_fn=loss_fn)
    data = ArrayLoader({"x": _X, "tokens": _TOKENS}, 7)
    history = trainer.fit(data, data, max_epochs=1)
    close([*history["train/sum"], *history["val/sum"]], [_X.sum()] * 2, "the sums of all samples")
    return [w_of(trainer), history["val/loss"][-1]], max(computed)


@about("update")
def parts_make_the_whole_batchs_update(kit: Kit, folder: Path) -> None:
    for micro_batch, accumulate, largest in ((3, 1, 3), (5, 2, 4), ("auto", 1, 7)):
        found, computed = _fit(kit, 0, micro_batch, accumulate, is_alone=True)
        close(found, _by_hand(7 * accumulate), tolerance=1e-5)
        equal(computed, largest, "the most samples at once")


@about("update")
def parts_make_the_same_update_on_two_ranks(kit: Kit, folder: Path) -> None:
    for micro_batch in (2, "auto"):
        for found, _ in on_ranks(kit, _fit, micro_batch):
            close(found, _by_hand(14), tolerance=1e-5)


@about("update", "checkpoints")
def a_run_in_parts_resumes_exactly(kit: Kit, folder: Path) -> None:
    def fit(*more: Any, **options: Any) -> Any:
        hooks = BackwardHook(micro_batch=3), *more
        trainer = mlp_trainer(kit, *hooks, dropout=0.3, batchnorm=True, **options)
        trainer.fit(ArrayLoader(samples(24), 6), max_epochs=1)
        return trainer.get_weights()

    with raises(Crash):
        fit(CheckpointHook(every=1), crash_after(3), work_dir=folder)
    equal(fit(CheckpointHook(every=1), work_dir=folder), fit())


@about("update")
def a_batch_that_cannot_be_cut_is_refused(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, BackwardHook(micro_batch=2), loss_fn=lambda it, x: it(x[0]).mean())
    with raises(ConfigError, "micro_batch cannot cut", r"sizes \[4, 3\]"):
        trainer.fit([(_X[:4], _X[:3])], max_epochs=1)
    equal(w_of(trainer), 0)


@about("update")
def only_a_lack_of_memory_is_tried_again(kit: Kit, folder: Path) -> None:
    calls: list[int] = []

    def loss_fn(model: Any, batch: Any) -> Any:
        calls.append(batch.shape[0])
        raise Crash

    with raises(Crash):
        dot_trainer(kit, BackwardHook(micro_batch="auto"), loss_fn=loss_fn).fit([_X], max_epochs=1)
    equal(calls, [23])
