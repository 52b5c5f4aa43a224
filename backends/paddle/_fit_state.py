"""The progress that paddle.Model and its callbacks keep outside the network and the optimizer."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from paddle.callbacks import EarlyStopping, ReduceLROnPlateau

from hookcore.backends.paddle import _private, _private_fit

_PROGRESS_OF = {
    EarlyStopping: ("best_value", "wait_epoch", "stopped_epoch"),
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


def _is_count(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_count, value))
    return isinstance(value, numbers.Real | np.ndarray | paddle.Tensor)


def metric_state(metric: Any) -> dict[str, Any]:
    """What a `Metric` has counted. It has no `state_dict`, so its numbers stand for that."""
    return {name: it for name, it in vars(metric).items() if _is_count(it)}


def _by_name(things: Iterable[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for thing in things:
        name = type(thing).__name__
        named[f"{name} {sum(it.split()[0] == name for it in named)}"] = thing
    return named


class ModelState:
    """For `register_state`: the running metrics, the loss scale and the callbacks' progress."""

    def __init__(self) -> None:
        self.model: Any = None
        self.callbacks: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        if self.model is None:
            return {"metrics": {}, "scaler": None, "callbacks": {}}
        scaler, metrics = _private_fit.loss_scaler(self.model), _private_fit.metrics_of(self.model)
        return {
            "metrics": {name: metric_state(it) for name, it in _by_name(metrics).items()},
            "scaler": None if scaler is None else scaler.state_dict(),
            "callbacks": {
                name: callback_state(it) for name, it in _by_name(self.callbacks).items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.model is None:
            return
        for name, metric in _by_name(_private_fit.metrics_of(self.model)).items():
            vars(metric).update(copy.deepcopy(state["metrics"].get(name, {})))
        if state["scaler"] and (scaler := _private_fit.loss_scaler(self.model)):
            scaler.load_state_dict(state["scaler"])
        for name, callback in _by_name(self.callbacks).items():
            load_callback_state(callback, state["callbacks"].get(name, {}))
