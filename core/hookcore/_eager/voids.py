"""Batches whose loss is a mean of nothing. No factor would take NaN out of their gradients."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._eager.gradients import EagerGradients
from hookcore._eager.model import EagerTensors


class VoidBatches:
    """On the host their backward pass is left out. On an accelerator, to ask would stall it
    between the two passes, so there each gradient is masked on its way to its parameter."""

    def __init__(self, step: EagerGradients, tensors: EagerTensors) -> None:
        self._step, self._tensors = step, tensors
        self._is_void: Any = None
        self._unmasked: list[Any] = []

    def forget(self) -> None:
        self._is_void, self._unmasked = None, []

    def loss_of(self, outputs: dict[str, Any], *, is_wrapped: bool) -> Any:
        """None if no backward pass is to be made. A user's parallel wrapper needs each."""
        tensors, weight, loss = self._tensors, outputs["weight"], outputs["loss"]
        is_known = tensors.is_on_host or not tensors.is_tensor(weight)
        if is_known and float(tensors.detach(weight)):
            return loss
        is_void = (tensors.stack([tensors.detach(weight)])[0] == 0) & ~loss.detach().isfinite()
        if is_wrapped:
            self._unmasked.append(is_void)
        elif tensors.is_on_host or not self._step.can_mask():
            return None if is_void.item() else loss
        else:
            self._is_void = is_void
        return loss

    def backpropagate(self, loss: Any) -> None:
        step = self._step
        if self._is_void is None:
            return step.backpropagate(loss)
        mask, self._is_void = partial(step.masked, is_void=self._is_void), None
        trained = filter(step.weights.is_trainable, step.parameters())
        hooks = [it.register_hook(mask) for it in trained]
        try:
            step.backpropagate(loss)
        finally:
            for hook in hooks:
                hook.remove()

    def refuse_spoilt_gradients(self) -> None:
        """After the backward passes, so that the device has work while the host waits."""
        tensors = self._tensors
        if not self._unmasked or not any(tensors.read([self._unmasked])[0]):
            return
        own = [tensors.own_part(it.grad) for it in self._step.parameters() if it.grad is not None]
        if not math.isfinite(sum(tensors.norms(own))):
            raise ConfigError(
                'A batch whose "weight" is 0 has a loss of 0/0, which has spoilt the gradients of '
                "your parallel wrapper. Divide by the weight clamped to 1 at least."
            )
