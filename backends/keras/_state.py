"""The progress that Keras and its callbacks keep outside the model and the optimizer."""

from __future__ import annotations

import copy
from typing import Any

from keras import callbacks as stock

from hookcore._data.random_state import RandomState
from hookcore.backends.keras import _private
from hookcore.backends.keras._engine import KerasEngine

_PROGRESS_OF = {
    stock.EarlyStopping: ("best", "best_epoch", "best_weights", "wait", "stopped_epoch"),
    stock.History: ("epoch", "history"),
    stock.ModelCheckpoint: ("best", *_private.CHECKPOINT_PROGRESS),
    stock.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
}


def _has_state(callback: Any) -> bool:
    return hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")


def _state_of(callback: Any) -> dict[str, Any]:
    """The counters of a stock callback, and the `state_dict` of one that has it."""
    names = [it for kind, own in _PROGRESS_OF.items() if isinstance(callback, kind) for it in own]
    state = {name: getattr(callback, name) for name in names if hasattr(callback, name)}
    return {**state, "own": callback.state_dict()} if _has_state(callback) else state


def _numbered(callbacks: list[Any]) -> dict[str, Any]:
    """By class, so that adding a callback of another class moves no state."""
    kinds = [type(it).__name__ for it in callbacks]
    return {f"{it} {kinds[:at].count(it)}": callbacks[at] for at, it in enumerate(kinds)}


class FitState:
    """For `register_state`: the running metrics, the RNG state and the callbacks' progress."""

    def __init__(self, engine: KerasEngine) -> None:
        self._engine, self._model = engine, engine.backend.model
        self._random = RandomState(engine.random)
        self.begin_call([])

    def begin_call(self, callbacks: list[Any]) -> None:
        self._callbacks = callbacks
        self.logs: dict[str, Any] = {}
        """Those of the latest step."""
        self.ending: tuple[int, dict[str, float]] | None = None
        """An epoch and its logs, which wait for Keras' validation and then go to on_epoch_end."""
        self.for_keras: dict[str, Any] = {}
        """What hooks have logged in this epoch, under Keras' names."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "metrics": [it.value for it in self._model.metrics_variables],
            "random": self._random.get(),
            "callbacks": {key: _state_of(it) for key, it in _numbered(self._callbacks).items()},
            "stopped": bool(self._model.stop_training),
            "logs": dict(self.logs),
            "ending": self.ending,
            "for keras": dict(self.for_keras),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        variables, saved = self._model.metrics_variables, state["metrics"]
        self._model.reset_metrics()
        if [tuple(it.shape) for it in variables] == [tuple(it.shape) for it in saved]:
            for variable, value in zip(variables, saved, strict=True):
                self._engine.weights.assign(variable, value)
        self._random.set(state["random"])
        self.logs, self.ending, self.for_keras = state["logs"], state["ending"], state["for keras"]
        callbacks = _numbered(self._callbacks)
        for key, callback in callbacks.items():
            own = dict(state["callbacks"].get(key, {}))
            if "own" in own and _has_state(callback):
                callback.load_state_dict(own["own"])
            vars(callback).update({k: copy.copy(it) for k, it in own.items() if k != "own"})
        may_go_on = state["callbacks"].keys() - callbacks.keys() or any(
            isinstance(it, stock.EarlyStopping) and it.stopped_epoch and it.wait < it.patience
            for it in self._callbacks
        )
        self._model.stop_training = state["stopped"] and not may_go_on
