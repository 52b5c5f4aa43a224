"""The progress that paddle.Model and its callbacks keep outside the network and the optimizer."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.callbacks import EarlyStopping, ReduceLROnPlateau

from hookcore.backends.paddle import _private
from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.backends.paddle._hosts.engine import _private as _private_engine

_PROGRESS_OF = {
    EarlyStopping: ("best_value", "wait_epoch", "stopped_epoch"),
    _private_engine.History: ("epoch", "history"),
    ReduceLROnPlateau: ("best", "wait", "cooldown_counter", "epoch"),
}


def _loader_of(callback: Any) -> Any:
    load = getattr(callback, "load_state_dict", None) or getattr(callback, "set_state_dict", None)
    return load if hasattr(callback, "state_dict") else None


def callback_state(callback: Any) -> dict[str, Any]:
    """The counters of a stock callback, and the `state_dict` of one that has it."""
    names = [it for kind, own in _PROGRESS_OF.items() if isinstance(callback, kind) for it in own]
    state = {name: getattr(callback, name) for name in names if hasattr(callback, name)}
    return {**state, "own": callback.state_dict()} if _loader_of(callback) else state


def load_callback_state(callback: Any, state: dict[str, Any]) -> None:
    vars(callback).update({name: it for name, it in state.items() if name != "own"})
    if "own" in state and (load := _loader_of(callback)):
        load(state["own"])


def apply_reduced_rate(callback: Any, optimizer: Any) -> None:
    """`ReduceLROnPlateau` changes the rate that an optimizer reports, not the one it steps with."""
    is_reducer = isinstance(callback, ReduceLROnPlateau)
    if is_reducer and optimizer is not None and _private.owned_scheduler(optimizer) is None:
        optimizer.set_lr(optimizer.get_lr())


def has_patience_left(callback: Any) -> bool:
    """Whether this is an `EarlyStopping` that would not stop now, as after raising `patience`."""
    return isinstance(callback, EarlyStopping) and bool(callback.wait_epoch < callback.patience)


def attributes_of(metric: Any) -> dict[str, Any]:
    """Copies, which the metric's `reset` and `update` leave alone."""
    return {name: copy.copy(it) if _is_count(it) else it for name, it in vars(metric).items()}


@contextmanager
def counting_apart(metrics: list[Any]) -> Iterator[None]:
    """Training and evaluation share their metrics, and an evaluation may come in mid-epoch."""
    before = [attributes_of(metric) for metric in metrics]
    for metric in metrics:
        metric.reset()
    yield
    for metric, state in zip(metrics, before, strict=True):
        vars(metric).update(state)


def _is_count(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_count, value.values() if isinstance(value, dict) else value))
    return isinstance(value, numbers.Real | np.ndarray | paddle.Tensor)


def _counts_of(metric: Any) -> dict[str, Any]:
    """A `Metric` has no `state_dict`. Its progress is what `reset` would change."""
    blank = copy.copy(metric)
    vars(blank).update(attributes_of(metric))
    blank.reset()
    return {
        name: it
        for name, it in vars(metric).items()
        if _is_count(it) and not np.array_equal(it, vars(blank).get(name))
    }


def _numbered(callbacks: list[Any]) -> dict[str, Any]:
    """By class, so that adding a callback of another class moves no state."""
    kinds = [type(it).__name__ for it in callbacks]
    return {f"{it} {kinds[:at].count(it)}": callbacks[at] for at, it in enumerate(kinds)}


class ModelState:
    """For `register_state`: the running metrics, the loss scale and the callbacks' progress."""

    def __init__(self) -> None:
        self.model: Any = None
        self.callbacks: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        scaler = _private_fit.loss_scaler(self.model)
        return {
            "metrics": {str(it.name()): _counts_of(it) for it in self._metrics()},
            "scaler": None if scaler is None else scaler.state_dict(),
            "callbacks": {key: callback_state(it) for key, it in _numbered(self.callbacks).items()},
            "stopped": bool(self.model.stop_training),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for metric in self._metrics():
            metric.reset()
            vars(metric).update(state["metrics"].get(str(metric.name()), {}))
        if state["scaler"] and (scaler := _private_fit.loss_scaler(self.model)):
            scaler.load_state_dict(state["scaler"])
        callbacks = _numbered(self.callbacks)
        for key, callback in callbacks.items():
            load_callback_state(callback, state["callbacks"].get(key, {}))
        may_go_on = state["callbacks"].keys() - callbacks.keys() or any(
            map(has_patience_left, self.callbacks)
        )
        self.model.stop_training = state["stopped"] and not may_go_on

    def _metrics(self) -> list[Any]:
        return _private_fit.metrics_of(self.model)
