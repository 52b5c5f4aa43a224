"""Every use of the private API of paddle.Model and of its callbacks.

tests/backends/paddle/hosts/test_fit_private.py pins each.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle.hapi.callbacks import CallbackList

from hookcore.hosts import require_names

_TASKS = ("fit", "evaluate", "predict")


class Call(NamedTuple):
    """The call of `fit`, `evaluate` or `predict` that is setting up its callbacks."""

    task: str
    callbacks: Any
    """Its `CallbackList`."""
    train_data: Any
    val_data: Any
    eval_freq: int
    accumulate: int


def call_in_progress(model: Any) -> Call | None:
    """From a callback's `set_params`. Paddle tells callbacks none of this, so it is read from
    the callers' variables."""
    frame, callbacks = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        own = frame.f_locals
        if callbacks is None and isinstance(own.get("self"), CallbackList):
            callbacks = own["self"]
        if callbacks and own.get("self") is model and frame.f_code.co_name in _TASKS:
            return Call(
                frame.f_code.co_name,
                callbacks,
                own.get("train_loader"),
                own.get("eval_loader"),
                own.get("eval_freq", 1),
                own.get("accumulate_grad_batches", 1),
            )
    return None


def take_events(callbacks: Any, receiver: Callable[..., None]) -> None:
    """Send every event of a `CallbackList` to `receiver(name, *arguments)` instead."""
    callbacks._call = receiver


PASS_METHOD = "_run_one_epoch"
"""`(loader, callbacks, mode, logs)`: the loop over batches, for training and for passes."""


def check(model: Any) -> None:
    names = (PASS_METHOD, "_optimizer", "_loss", "_metrics", "_inputs", "_adapter._amp_level")
    require_names(model, names, f"the Model of Paddle {paddle.__version__}", "3.3")


def take_num_iters(model: Any) -> int | None:
    """Return the call's `num_iters`, which Paddle then no longer counts down."""
    limit, model.num_iters = getattr(model, "num_iters", None), None
    return limit


def begin_evaluation(model: Any, loader: Any) -> None:
    """Name the loader whose padding Paddle leaves out of the metrics."""
    model._test_dataloader = loader


def optimizer_of(model: Any) -> Any:
    return model._optimizer


def loss_of(model: Any) -> Any:
    return model._loss


def metrics_of(model: Any) -> list[Any]:
    return list(getattr(model, "_metrics", ()))


def split_batch(model: Any, batch: Any) -> tuple[list[Any], list[Any]]:
    """The network's inputs and the labels, as `Model` divides a batch."""
    flat = paddle.utils.flatten(batch)
    return flat[: len(model._inputs)], flat[len(model._inputs) :]


def loss_scaler(model: Any) -> Any:
    """The `GradScaler`, made now if the first batch would make it; None without AMP."""
    if not isinstance(model, paddle.Model) or model._adapter._amp_level == "O0":
        return None
    if getattr(model, "_scaler", None) is None:
        model._scaler = paddle.amp.GradScaler(**model._adapter._amp_configs)
    return model._scaler


def skip_into_epoch(callback: Any, batches: int) -> None:
    """After `on_epoch_begin`: `ProgBarLogger` counts for itself, and divides by the time taken."""
    if isinstance(callback, paddle.callbacks.ProgBarLogger) and batches:
        callback.train_step = batches
        getattr(callback, "_train_timer", {})["batch_time"] = 1e-9


class HasOptimizer:
    """Callbacks find the optimizer under a private name of their `model`."""

    optimizer: Any

    @property
    def _optimizer(self) -> Any:
        return self.optimizer
