from __future__ import annotations

from typing import Any

from hookcore import BaseTrainer, History, Hook, Priority

_LONG = 64


class HistoryHook(Hook):
    """Keeps the `History` that `fit` returns.

    If the run ends within an epoch, the last training mean covers that part of it.
    """

    priority = Priority.LOWEST

    def __init__(self, *, priority: float | str | None = None, name: str | None = None) -> None:
        super().__init__(priority=priority, name=name)
        self._history = History()

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            trainer.metrics.watch(self.name)
            trainer.history = self._history = History()

    def after_resume(self, trainer: BaseTrainer) -> None:
        trainer.history = self._history

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        self._history.add(trainer.step, trainer.metrics.take(self.name))

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._history.add(trainer.step, trainer.metrics.take(self.name, mode="val"))

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            # Only in the result: if the run goes on, the whole epoch's mean takes its place.
            trainer.history = _history_from(self.state_dict())
            trainer.history.add(trainer.step, trainer.metrics.take(self.name, clear=False))

    def state_dict(self) -> dict[str, Any]:
        history = self._history
        return {name: [_packed(history.steps[name]), _packed(history[name])] for name in history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = _history_from(state)


def _history_from(state: dict[str, Any]) -> History:
    history = History()
    for name, (steps, values) in state.items():
        history.steps[name], history[name] = _unpacked(steps), _unpacked(values)
    return history


def _packed(numbers: list[Any]) -> Any:
    """Every checkpoint holds the whole history, so a long one must be small and quick to write."""
    if len(numbers) < _LONG:
        return list(numbers)
    import numpy as np

    array = np.array(numbers)
    if array.dtype.kind == "i" and (gaps := np.diff(array))[0] > 0 and (gaps == gaps[0]).all():
        return {"range": [numbers[0], numbers[-1] + 1, int(gaps[0])]}
    return array


def _unpacked(packed: Any) -> list[Any]:
    if isinstance(packed, dict):
        return list(range(*packed["range"]))
    return list(packed) if isinstance(packed, list) else list(packed.tolist())
