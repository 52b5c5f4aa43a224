"""The progress that Keras and its callbacks keep outside the model and the optimizer."""

from __future__ import annotations

from collections.abc import Callable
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
    stock.SwapEMAWeights: _private.SWAP_PROGRESS,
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
        self.val_logs: dict[str, Any] = {}
        """Those of the latest validation, under Keras' names."""
        self.for_keras: dict[str, Any] = {}
        """What hooks have logged in this epoch, under Keras' names."""

    def snapshot(self) -> Callable[[], None]:
        """Returns what puts back the progress, the rates and the RNG state of this moment."""
        engine, step = self._engine, self._engine.main_step
        assert step is not None
        progress, rates = _copied(self._progress()), step.get_lrs()
        seeds = {k: engine.tensors.clone(it) for k, it in engine.weights.extra_state().items()}

        def undo() -> None:
            self._load_progress(progress)
            engine.weights.load_extra_state(seeds)
            step.set_lrs(rates)

        return undo

    def _progress(self) -> dict[str, Any]:
        return {
            "random": self._random.get(),
            "callbacks": {key: _state_of(it) for key, it in _numbered(self._callbacks).items()},
            "stopped": bool(self._model.stop_training),
            "ending": self.ending,
            "logs": [self.logs, self.val_logs, self.for_keras],
        }

    def _load_progress(self, state: dict[str, Any]) -> None:
        self._random.set(state["random"])
        self.ending, self._model.stop_training = state["ending"], state["stopped"]
        self.logs, self.val_logs, self.for_keras = state["logs"]
        for key, callback in _numbered(self._callbacks).items():
            own = state["callbacks"].get(key, {})
            if "own" in own and _has_state(callback):
                callback.load_state_dict(own["own"])
            vars(callback).update({name: it for name, it in own.items() if name != "own"})

    def state_dict(self) -> dict[str, Any]:
        metrics = [it.value for it in self._model.metrics_variables]
        return {**_copied(self._progress()), "metrics": metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        variables, saved = self._model.metrics_variables, state["metrics"]
        self._model.reset_metrics()
        if [tuple(it.shape) for it in variables] == [tuple(it.shape) for it in saved]:
            for variable, value in zip(variables, saved, strict=True):
                self._engine.weights.assign(variable, value)
        self._load_progress(state)
        if state["callbacks"].keys() - _numbered(self._callbacks).keys() or any(
            isinstance(it, stock.EarlyStopping) and it.stopped_epoch and it.wait < it.patience
            for it in self._callbacks
        ):  # what has stopped it may be gone, or more patient now
            self._model.stop_training = False


def _copied(state: Any) -> Any:
    """Its lists and dicts, which callbacks change in place, but not the arrays in them."""
    if type(state) is dict:
        return {name: _copied(it) for name, it in state.items()}
    return list(map(_copied, state)) if type(state) is list else state
