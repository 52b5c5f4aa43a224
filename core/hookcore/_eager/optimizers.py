"""The optimizers of an eager step: which parameters they hold, and their modes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from hookcore._contracts.errors import ConfigError, abridge
from hookcore._contracts.protocols import Step
from hookcore._eager.model import EagerTensors, EagerWeights


class EagerOptimizers(Step):
    def __init__(self, optimizer: Any, weights: EagerWeights, tensors: EagerTensors) -> None:
        self.optimizer, self.weights, self.tensors = optimizer, weights, tensors
        self.optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        self._evaluates_otherwise: list[Any] = []

    @abstractmethod
    def parameters(self) -> list[Any]:
        """The parameters that the optimizer holds."""

    def _kind(self) -> str:
        return " + ".join(type(it).__name__ for it in self.optimizers)

    def parameter_names(self) -> dict[int, str]:
        """The optimizer's parameters' names by `id`. Those outside the model are numbered."""
        known = {id(value): name for name, value in self.weights.parameters().items()}
        return {id(it): known.get(id(it), f"#{at}") for at, it in enumerate(self.parameters())}

    def check_parameters(self, trains: tuple[str, ...] | None) -> None:
        names = [name for name in self.parameter_names().values() if not name.startswith("#")]
        if not names:
            raise ConfigError(
                "The optimizer holds none of the model's parameters, so nothing would train. Build "
                "it from this model's parameters(), after any copying or sharding."
            )
        if self.optimizers[1:] and len(self.parameter_names()) < len(self.parameters()):
            held, by_id = [id(it) for it in self.parameters()], self.parameter_names()
            twice = {by_id[it] for it in held if held.count(it) > 1}
            raise ConfigError(f"Two of the optimizers hold {abridge(twice)}. Give each its own.")
        if trains and not all(isinstance(it, str) for it in trains):
            raise ConfigError(f"trains takes the starts of parameters' names here, not {trains!r}.")
        others = [name for name in names if trains and not name.startswith(trains)]
        if others:
            raise ConfigError(f"trains={trains!r}, but the optimizer holds {abridge(others)} too.")

    def _by_name(self) -> dict[str, Any]:
        """The optimizer's parameters, each under its first name among the weights."""
        names = self.parameter_names()
        names |= {id(it): name for name, it in reversed(self.weights.named_parameters().items())}
        return {names[id(it)]: it for it in self.parameters()}

    def trained_names(self) -> Collection[str]:
        return self._by_name().keys()

    def by_name(self) -> dict[str, Any]:
        """The model's parameters and the optimizer's others, as `parameter_names` names them."""
        return {**self.weights.parameters(), **self._outside()}

    def gradients(self) -> dict[str, Any]:
        return {name: it.grad for name, it in self._by_name().items() if it.grad is not None}

    def _outside(self) -> dict[str, Any]:
        names = self.parameter_names()
        return {names[id(it)]: it for it in self.parameters() if names[id(it)].startswith("#")}

    @contextmanager
    def training(self) -> Iterator[None]:
        own = [it for it in self.optimizers if hasattr(it, "train") and hasattr(it, "eval")]
        for optimizer in own:
            optimizer.train()
        self._evaluates_otherwise = own
        try:
            yield
        finally:
            self._evaluates_otherwise = []
            for optimizer in own:
                optimizer.eval()

    def evaluation_weights(self) -> dict[str, Any]:
        if not self._evaluates_otherwise:
            return {}
        held = {
            id(it): (it, self.tensors.clone(it))
            for it in self.parameters()
            if self.weights.is_trainable(it)
        }
        try:
            for optimizer in self._evaluates_otherwise:
                optimizer.eval()
            named = self.weights.named_parameters().items()
            return {name: self.tensors.clone(it) for name, it in named if id(it) in held}
        finally:
            for optimizer in self._evaluates_otherwise:
                optimizer.train()
            for parameter, before in held.values():  # the way there and back would round them
                self.tensors.copy_into(parameter, before)

    def for_each(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """One `optimizer_state` from each optimizer's. `each_of` undoes it."""
        return {"each": states} if states[1:] else states[0]

    def each_of(self, state: dict[str, Any]) -> list[dict[str, Any]]:
        return list(state.get("each", [state]))

    def prefixes(self) -> list[str]:
        """For the names of each optimizer's `settings`."""
        return [
            f"{type(it).__name__} {at + 1}: " * (at > 0) for at, it in enumerate(self.optimizers)
        ]
