from __future__ import annotations

from collections import defaultdict
from typing import Any

from hookcore import BaseTrainer, History, Hook, Priority

_LONG = 64


class HistoryHook(Hook):
    """Records each epoch's and each evaluation's metrics in the `History` that `fit` returns.

    It is a default hook. If the run ends in the middle of an epoch, the last training mean covers
    the part that has run.

    Example:
        ```python
        trainer = Trainer(model, optimizer, loss_fn)  # it has a HistoryHook by default
        history = trainer.fit(train_loader, val_loader, max_epochs=3)
        print(history["val/loss"])
        ```
    """

    priority = Priority.LOWEST

    def __init__(self, *, priority: float | str | None = None, name: str | None = None) -> None:
        super().__init__(priority=priority, name=name)
        self._history = History()
        self._columns: defaultdict[str, list[_Column]] = defaultdict(_two_columns)

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            trainer.metrics.watch(self.name)
            trainer.history = self._history = History()
            self._columns.clear()

    def after_resume(self, trainer: BaseTrainer) -> None:
        trainer.history = self._history

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        self._history.add(trainer.step, trainer.metrics.take(self.name))

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._history.add(trainer.step, trainer.metrics.take(self.name, mode="val"))

    def after_host_log(self, trainer: BaseTrainer) -> None:
        self._history.add(trainer.step, trainer.metrics.take(self.name, mode="host"))

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            # Only in the result: if the run goes on, the whole epoch's mean takes its place.
            trainer.history = _history_from(self.state_dict())
            trainer.history.add(trainer.step, trainer.metrics.take(self.name, clear=False))

    def state_dict(self) -> dict[str, Any]:
        history = self._history
        return {
            name: [
                self._columns[name][0].packed(history.steps[name]),
                self._columns[name][1].packed(values),
            ]
            for name, values in history.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = _history_from(state)
        self._columns.clear()


def _history_from(state: dict[str, Any]) -> History:
    history = History()
    for name, (steps, values) in state.items():
        history.steps[name], history[name] = _unpacked(steps), _unpacked(values)
    return history


class _Column:
    """Every checkpoint holds the whole history, and its state is taken before each evaluation.
    So a long list is kept as an array too, to which only what is new is added."""

    def __init__(self) -> None:
        self._array: Any = None
        self._count, self._is_even = 0, True

    def packed(self, numbers: list[Any]) -> Any:
        if len(numbers) < _LONG:
            return list(numbers)
        import numpy as np

        count, known = len(numbers), self._count
        if self._array is None or not known <= count <= len(self._array):
            self._array, self._is_even, known = np.resize(np.array(numbers), 2 * count), True, 0
        self._array[known:count], self._count = numbers[known:], count
        gap = numbers[1] - numbers[0]
        self._is_even = self._is_even and self._array.dtype.kind == "i" and gap > 0
        self._is_even = (
            self._is_even and (np.diff(self._array[max(known - 1, 0) : count]) == gap).all()
        )
        if self._is_even:
            return {"range": [numbers[0], numbers[-1] + 1, gap]}
        return self._array[:count]


def _two_columns() -> list[_Column]:
    return [_Column(), _Column()]


def _unpacked(packed: Any) -> list[Any]:
    if isinstance(packed, dict):
        return list(range(*packed["range"]))
    return list(packed) if isinstance(packed, list) else list(packed.tolist())
