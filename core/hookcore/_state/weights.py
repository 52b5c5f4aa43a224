"""The model's weights, and those that stand in for them during one pass."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hookcore._contracts.errors import ConfigError, abridge
from hookcore._contracts.protocols import Engine
from hookcore._contracts.refusals import check_same_tensors
from hookcore._state.registry import Misfit


class ModelWeights:
    def __init__(self, engine: Engine) -> None:
        self._weights, self._clone = engine.weights, engine.tensors.clone
        self._set_aside: dict[str, Any] | None = None
        self.version = 0

    def copy(self) -> dict[str, Any]:
        return {name: self._clone(value) for name, value in self._weights.tensors().items()}

    def overwrite(self, weights: Mapping[str, Any]) -> None:
        self._load(weights)
        self.version += 1

    def stand_in(self, weights: Mapping[str, Any]) -> None:
        self._set_aside = self._set_aside or self.copy()
        self._load(weights)

    @contextmanager
    def for_one_pass(self) -> Iterator[None]:
        """Afterwards, undo what `stand_in` has done inside."""
        outer, self._set_aside = self._set_aside, None
        try:
            yield
        finally:
            if self._set_aside is not None:
                self._weights.load(self._set_aside)
            self._set_aside = outer

    def _load(self, weights: Mapping[str, Any]) -> None:
        message = "These weights do not fit the model"
        check_same_tensors(weights, self._weights.tensors(), ConfigError, message, partial=True)
        self._weights.load(weights)

    def state_dict(self) -> dict[str, Any]:
        return self._weights.tensors()

    def check_state(self, saved: dict[str, Any]) -> None:
        check_same_tensors(saved, self._weights.tensors(), Misfit, "holds another model's weights")

    def load_state_dict(self, saved: dict[str, Any]) -> list[str]:
        recast = [name for name, it in self.state_dict().items() if it.dtype != saved[name].dtype]
        self._weights.load(saved)
        return [f"the data type of {abridge(recast)} has changed"] if recast else []
