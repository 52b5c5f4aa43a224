"""A Keras model's optimizers: their gradients, learning rates and state."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import keras
import numpy as np

from hookcore import CheckpointError, UnsupportedError
from hookcore.backends.keras import _private
from hookcore.backends.keras._backend import Backend
from hookcore.backends.keras._weights import KerasWeights
from hookcore.engine import Scheduler, Step


def optimizers_of(model: Any) -> list[Any]:
    """The compiled one, and any that a model with its own `train_step` holds as attributes."""
    held = [getattr(model, "optimizer", None), *vars(model).values()]
    return list({id(it): it for it in held if isinstance(it, keras.Optimizer)}.values())


def innermost(optimizers: list[Any]) -> list[Any]:
    """Those that have a learning rate, within any `LossScaleOptimizer` or `MultiOptimizer`."""
    unscaled = [getattr(it, "inner_optimizer", it) for it in optimizers]
    return [inner for it in unscaled for inner in getattr(it, "optimizers", [it])]


def has_schedule(optimizer: Any) -> bool:
    return not isinstance(_private.rate_of(optimizer), keras.Variable)


class KerasStep(Step):
    """Keras makes the update. Each of the `innermost` optimizers is a parameter group."""

    def __init__(self, optimizers: list[Any], weights: KerasWeights, backend: Backend) -> None:
        self.optimizer, self.optimizers = optimizers[0], optimizers
        self._weights, self._backend, self.groups = weights, backend, innermost(optimizers)
        is_scheduled = any(map(has_schedule, self.groups))
        self.scheduled = tuple(self.groups) if is_scheduled else ()
        self._rates = [] if is_scheduled else [_private.rate_of(it) for it in self.groups]
        self._known: tuple[list[Any], list[int], list[float]] = [], [], []
        self._is_wanted = False
        self._first_rates = self.get_lrs()
        self.factor: float | None = None
        """For the `scheduled` ones, whose rate cannot be set."""
        self.has_stepped = False
        """Whether the schedules have moved on from the rate of the current iteration."""
        self.keeps_rates = False
        """Whether a resume takes the rates from `state_dict`, since Keras' callbacks set them."""
        self._gradients: dict[str, Any] = {}
        self._replaced: set[str] = set()
        self._skipped = 0

    # The update

    def _is_keras_own(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("Keras makes the update itself.")

    backward = apply = _is_keras_own

    def review(
        self, gradients: list[Any], variables: list[Any], show: Callable[[], bool]
    ) -> list[Any] | None:
        """Offer the gradients while `show` runs, and return what a `Review` does."""
        scale, weights = self.loss_scale(), self._weights
        names = [weights.names.get(id(it), it.path) for it in variables]
        pairs = [(name, it) for name, it in zip(names, gradients, strict=True) if it is not None]
        self._gradients = {name: it if scale == 1 else it / scale for name, it in pairs}
        frozen, self._replaced = weights.frozen, set()
        try:
            if not show():
                return None
            if not self._replaced and weights.frozen <= frozen:
                return gradients
            new = {name: self._gradients[name] * scale for name in self._replaced}
            return [
                None if id(variable) in weights.frozen else new.get(name, it)
                for name, it, variable in zip(names, gradients, variables, strict=True)
            ]
        finally:
            self._gradients = {}

    def gradients(self) -> dict[str, Any]:
        return dict(self._gradients)

    def map_gradients(self, fn: Callable[[str, Any], Any], names: Collection[str]) -> None:
        for name in [it for it in self._gradients if it in names]:
            old = self._gradients[name]
            self._gradients[name] = keras.ops.convert_to_tensor(fn(name, old), old.dtype)
            self._replaced.add(name)

    def grad_norm(self) -> float:
        return math.hypot(*self._backend.tensors.norms(list(self._gradients.values())))

    def loss_scale(self) -> float:
        scale = self.optimizer.scale_loss(1.0)
        return scale if isinstance(scale, float) else float(self._backend.to_host(scale))

    def outputs(self) -> dict[str, Any]:
        return {}

    def window_outputs(self) -> list[dict[str, Any]]:
        return []

    def skipped(self) -> int:
        return self._skipped

    def set_skipped(self, count: int) -> None:
        self._skipped = count

    # Learning rates

    def _number(self, rate: Any) -> float:
        """The shortest that gives this float32, so that 0.1 stays 0.1."""
        return float(str(self._backend.to_host(keras.ops.convert_to_tensor(rate))[()]))

    def _held(self) -> tuple[list[Any], list[int]]:
        tensors = _private.values_of(self._rates)
        return tensors, list(map(_private.version_of, tensors))

    def are_rates_known(self) -> bool:
        """Whether no one has written a rate since it was read, for which the device must wait."""
        if not self._known[0]:
            return not self._rates
        tensors, versions = self._held()
        return versions == self._known[1] and list(map(id, tensors)) == [*map(id, self._known[0])]

    def carry_rates_over(self) -> None:
        """A step has given the rates new tensors, with the values that were known. That is
        worth noting only as long as someone asks for them at every step."""
        self._known = (*self._held(), self._known[2]) if self._is_wanted else ([], [], [])
        self._is_wanted = False

    def get_lrs(self) -> list[float]:
        self._is_wanted = True
        if not self.are_rates_known():
            self._known = *self._held(), [self._number(it.value) for it in self._rates]
        return list(self._known[2])

    def set_lrs(self, rates: list[float]) -> None:
        for variable, rate in zip(self._rates, rates, strict=True):
            variable.assign(np.array(rate, variable.dtype))
        self._known = *self._held(), list(rates)

    def lr(self) -> float | None:
        return self.lrs()[0]

    def lrs(self) -> list[float]:
        factor = 1.0 if self.factor is None else self.factor
        return self.get_lrs() or [self._scheduled_rate(it) * factor for it in self.scheduled]

    def _scheduled_rate(self, optimizer: Any) -> float:
        schedule = _private.rate_of(optimizer)
        if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
            return self._number(optimizer.learning_rate)
        step = _private.steps_of(optimizer).value - int(self.has_stepped)
        return self._number(schedule(keras.ops.maximum(step, 0)))

    def scale_updates(self, factor: float | None) -> None:
        self.factor = factor

    def has_schedule(self) -> bool:
        return bool(self.scheduled)

    def scheduler(self, native: Any) -> Scheduler | None:
        if native is not None:
            raise UnsupportedError(
                "In Keras a schedule belongs in the optimizer, as its learning_rate. "
                "LrHook(factor=...) multiplies it."
            )
        return None

    # State

    def _kinds(self) -> list[str]:
        return [type(it).__name__ for it in self.groups]

    def state_dict(self) -> dict[str, Any]:
        names = self._weights.names
        return {
            "kinds": self._kinds(),
            "skipped": self._skipped,
            "first rates": self._first_rates,
            "trains": [
                [names.get(id(variable)) for variable in _private.trained_by(it)]
                for it in self.optimizers
            ],
            "variables": [[variable.value for variable in it.variables] for it in self.optimizers],
        }

    def check_state(self, state: dict[str, Any]) -> None:
        if state["kinds"] != self._kinds():
            raise CheckpointError(f"It is of {', '.join(state['kinds'])}, not {self._kinds()[0]}.")
        for optimizer, saved in zip(self.optimizers, state["variables"], strict=True):
            shapes = [[tuple(it.shape) for it in own] for own in (saved, optimizer.variables)]
            if optimizer.built and shapes[0] != shapes[1]:
                raise CheckpointError(
                    f"Its variables do not fit {type(optimizer).__name__}'s: other weights are "
                    "trainable, or an option such as momentum or a schedule has changed."
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights, self._skipped = self._weights, state["skipped"]
        for at, optimizer in enumerate(self.optimizers):
            if not optimizer.built and state["trains"][at]:  # as its first update would
                optimizer.build([weights.variables[it] for it in state["trains"][at]])
            for variable, value in zip(optimizer.variables, state["variables"][at], strict=True):
                weights.assign(variable, value)
        if self.keeps_rates and state["first rates"] != self._first_rates:  # the script's count
            found = zip(self.get_lrs(), state["first rates"], self._first_rates, strict=True)
            self.set_lrs([rate * new / old if old else new for rate, old, new in found])

    def settings(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for at, optimizer in enumerate(self.groups):
            prefix = f"optimizer {at + 1}'s " if at else ""
            options = {k: it for k, it in vars(optimizer).items() if k[0] != "_" and k != "built"}
            found |= {prefix + k: it for k, it in options.items() if isinstance(it, int | float)}
        return found
