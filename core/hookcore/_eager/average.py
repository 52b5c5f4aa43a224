"""The moving average of a PyTorch or Paddle model."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hookcore._contracts.protocols import Average

if TYPE_CHECKING:
    from hookcore._eager.model import EagerTensors, EagerWeights


class EagerAverage(Average):
    """A frozen parameter is its own average, until just before an update first moves it."""

    def __init__(self, weights: EagerWeights, tensors: EagerTensors, include_buffers: bool) -> None:
        self._weights, self._tensors, self._include_buffers = weights, tensors, include_buffers
        self._average: dict[str, Any] = {}
        self._has_a_mean: dict[str, bool] = {}
        self.catch_up()
        weights.before_first_moves(self.catch_up)

    @abstractmethod
    def to_float32(self, tensor: Any) -> Any: ...

    @abstractmethod
    def blend(self, averages: list[Any], weights: list[Any], decay: float) -> None: ...

    def catch_up(self) -> None:
        """Start an average for each tensor that is new, resized or no longer frozen."""
        weights, known = self._weights, self._average
        live, parameters = weights.tensors(), weights.named_parameters()
        self._sort_buffers(live, parameters)
        self._average = {
            name: known[name]
            if name in known and known[name].shape == it.shape
            else self._copy(name, it, parameters)
            for name, it in live.items()
            if name in known or name not in parameters or weights.is_trainable(parameters[name])
        }
        self._shapes = {name: it.shape for name, it in live.items() if name not in parameters}
        self._blended = [it for it in self._average if self._blends(it, live[it], parameters)]
        self._copied = self._average.keys() - self._blended
        self._averages = [self._average[name] for name in self._blended]
        # The parameter objects themselves, since a hook may give one new memory.
        self._parameters, self._live, self._is_stale = parameters, live, False
        self.widens = any(self._average[it].dtype != live[it].dtype for it in self._blended)

    def _sort_buffers(self, live: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
        """A mask of infinities is copied too: blending would make it NaN."""
        new = live.keys() - parameters.keys() - self._has_a_mean.keys()
        if self._include_buffers and new:
            self._has_a_mean |= dict.fromkeys(new, False)
            names = sorted(filter(lambda it: self._is_inexact(live[it]), new))
            derived, norms = self._weights.derived_buffers(), self._tensors.norms
            for name, norm in zip(names, norms([live[it] for it in names]), strict=True):
                self._has_a_mean[name] = name not in derived and math.isfinite(norm)

    def _is_inexact(self, tensor: Any) -> bool:
        return self._tensors.is_float(tensor) or bool(tensor.is_complex())

    def _blends(self, name: str, tensor: Any, parameters: Mapping[str, Any]) -> bool:
        return self._is_inexact(tensor) if name in parameters else self._has_a_mean.get(name, False)

    def _copy(self, name: str, tensor: Any, parameters: Mapping[str, Any]) -> Any:
        copy = self._tensors.clone(tensor)
        widens = self._blends(name, tensor, parameters) and not tensor.is_complex()
        return self.to_float32(copy) if widens else copy

    def update(self, decay: float) -> None:
        live, parameters = self._live, self._parameters
        if self._shapes:  # a forward pass may have replaced or resized a buffer
            live = self._weights.tensors()
            shapes = {name: it.shape for name, it in live.items() if name not in parameters}
            self._is_stale |= shapes != self._shapes or len(live) != len(self._live)
        if self._is_stale:
            self.catch_up()
            live, parameters = self._live, self._parameters
        self.blend(self._averages, [parameters.get(it, live[it]) for it in self._blended], decay)
        for name in self._copied:
            self._tensors.copy_into(self._average[name], live[name])

    def tensors(self) -> dict[str, Any]:
        return {**self._weights.tensors(), **self.own_tensors()}

    def own_tensors(self) -> dict[str, Any]:
        self.catch_up()
        return dict(self._average)

    def load(self, values: Mapping[str, Any]) -> None:
        live, parameters = self._weights.tensors(), self._weights.named_parameters()
        self._sort_buffers(live, parameters)
        known, self._average = self._average, {}
        for name, value in values.items():
            if name in live and tuple(live[name].shape) == tuple(value.shape):
                fits = name in known and known[name].shape == live[name].shape
                target = known[name] if fits else self._copy(name, live[name], parameters)
                self._tensors.copy_into(target, value)
            else:  # for a tensor that a hook is about to make again
                target = self._tensors.clone(value)
            self._average[name] = target
        self._is_stale = True
