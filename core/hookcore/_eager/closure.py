"""Optimizers that evaluate the loss themselves, such as LBFGS and SAM."""

from collections.abc import Callable
from typing import Any

from hookcore._contracts.arguments import signature
from hookcore._eager.model import EagerTensors


def needs_closure(optimizer: Any) -> bool:
    closure = signature(optimizer.step).parameters.get("closure")
    return closure is not None and (
        closure.default is closure.empty or hasattr(optimizer, "first_step")
    )


class Closure:
    """Its first call finds the gradients there already, unless the weights have moved since."""

    def __init__(
        self, parameters: list[Any], tensors: EagerTensors, loss: Any, again: Callable[[], Any]
    ) -> None:
        self._tensors, self._loss, self._again = tensors, loss, again
        self._start = [(it, tensors.clone(it)) for it in parameters]

    def __call__(self) -> Any:
        start, self._start = self._start, []
        if start and all(bool((now == before).all()) for now, before in start):
            return self._loss
        with self._tensors.framework.enable_grad():
            return self._again()
