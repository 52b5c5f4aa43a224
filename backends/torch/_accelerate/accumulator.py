"""What accelerate knows of the update, in a loop that the user keeps."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hookcore.backends.torch._accelerate import _private
from hookcore.backends.torch._accelerate.data import is_prepared
from hookcore.backends.torch._step import TorchStep


def accumulator_for(step: TorchStep, train_data: Any) -> Accelerated | None:
    """None unless the trainer has been given a prepared optimizer or a prepared loader."""
    accelerate = sys.modules.get("accelerate")
    if accelerate is None:
        return None
    kind = accelerate.optimizer.AcceleratedOptimizer
    prepared = [it for it in step.optimizers if isinstance(it, kind)]
    if not (prepared or is_prepared(train_data)):
        return None
    # Nothing that an Accelerator has prepared refers to it.
    alive = [it for it in gc.get_objects() if issubclass(type(it), accelerate.Accelerator)]
    owners = []
    for accelerator in alive:
        for it in _private.optimizers_of(accelerator):
            if it in step.optimizers or it.optimizer in step.optimizers:
                owners += [accelerator] * (accelerator not in owners)
                prepared += [it] * (it not in prepared)
    return Accelerated(step, prepared, owners, train_data) if prepared else None


class Accelerated:
    def __init__(
        self, step: TorchStep, optimizers: list[Any], accelerators: list[Any], train_data: Any
    ) -> None:
        self._step, self._optimizers, self._accelerators = step, optimizers, accelerators
        self._shared, self._scaler = optimizers[0].gradient_state, optimizers[0].scaler
        self._is_prepared = is_prepared(train_data)
        self.batches: int = self._shared.num_steps
        self.ends_with_the_data: bool = self._is_prepared and self._shared.sync_with_dataloader

    def states(self) -> dict[str, Any]:
        schedulers = [
            it.scheduler
            for accelerator in self._accelerators
            for it in _private.schedulers_of(accelerator)
            if any(own in self._optimizers for own in it.optimizers)
        ]
        found = {f"accelerate's scheduler {at + 1}": it for at, it in enumerate(schedulers)}
        return found if self._scaler is None else found | {"accelerate's scaler": self._scaler}

    def start_afresh(self) -> None:
        self._shared.sync_gradients = True
        for accelerator in self._accelerators:
            accelerator.step = 0
        self._step.zero_gradients()

    def has_read_all(self) -> bool:
        loader = self._shared.active_dataloader
        return self._is_prepared and (loader is None or loader.end_of_dataloader)

    def expect(self, batches: int, *, is_last: bool) -> None:
        # The loader raises its flag as it is read, perhaps before the earlier batches are used.
        if self._is_prepared and (loader := self._shared.active_dataloader) is not None:
            loader.end_of_dataloader = is_last and batches == 1
        if is_last and self.ends_with_the_data:
            for accelerator in self._accelerators:
                accelerator.step += -(accelerator.step + batches) % self._shared.num_steps

    def is_complete(self) -> bool:
        return bool(self._shared.sync_gradients)

    def was_skipped(self) -> bool:
        return any(it.step_was_skipped for it in self._optimizers)

    @contextmanager
    def unscaled(self) -> Iterator[None]:
        # The scaler unscales only once for each update, and the user's clipping may yet ask it to.
        scaler, optimizer = self._scaler, self._optimizers[0].optimizer
        if scaler is None or not scaler.is_enabled() or _private.has_unscaled(scaler, optimizer):
            yield
            return
        scale = scaler.scale(torch.ones((), device=self._step.tensors.device))
        self._step.scale_gradients(1 / scale)
        yield
        self._step.scale_gradients(scale)
