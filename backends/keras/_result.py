"""The weights that a Keras model has between two calls."""

from __future__ import annotations

from typing import Any

from hookcore.backends.keras._engine import KerasEngine
from hookcore.hosts import Trainers


class Result:
    """Keras' users save, export and call the model itself, so after `fit` it has the weights that
    were scored, as with the `use_ema` of Keras' optimizers. The trained ones wait here."""

    def __init__(self, trainers: Trainers, *, leaves_average: bool) -> None:
        self._trainers, self._leaves_average = trainers, leaves_average
        self._engine: KerasEngine | None = None
        self._trained: dict[str, Any] = {}
        self._left: list[int] = []

    def leave(self, engine: KerasEngine) -> None:
        if averages := self._trainers.averages():
            if self._leaves_average:
                own = engine.weights.tensors()
                self._trained = {name: engine.tensors.to_numpy(own[name]) for name in averages}
                engine.weights.load(averages)
            self._engine, self._left = engine, _digests(engine)

    def notice_edits(self, model: Any) -> None:
        """Weights that someone has loaded since are the model's, and no average stands in."""
        if self._engine is None:
            return
        if self._engine.backend.model is not model:  # the other one keeps its average
            self._engine, self._trained = None, {}
        elif _digests(self._engine) != self._left:
            self._engine, self._trained = None, {}
            self._trainers.latest().set_weights({})

    def take_back(self, model: Any) -> None:
        self.notice_edits(model)
        if self._engine is not None:
            self._engine.weights.load(self._trained)
        self._engine, self._trained = None, {}


def _digests(engine: KerasEngine) -> list[int]:
    tensors = engine.tensors
    return tensors.read_digests([tensors.digests(list(engine.weights.tensors().values()))])[0]
