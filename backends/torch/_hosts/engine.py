"""The PyTorch backend for a model whose modes, ranks and updates another trainer controls."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from hookcore import UnsupportedError
from hookcore._eager.step import EagerStep
from hookcore.backends.torch._step import TorchStep
from hookcore.backends.torch._trainer import TorchEngine
from hookcore.backends.torch._weights import TorchWeights
from hookcore.engine import EngineOptions


class HostedWeights(TorchWeights):
    _averaged: set[int] | None = None
    _may_leave_out = True

    def note_wrapper(self, wrapper: Any) -> None:
        """The host's DistributedDataParallel averages what was trainable when it was built."""
        if hasattr(wrapper, "find_unused_parameters"):
            self._may_leave_out = wrapper.find_unused_parameters
            self._averaged = {id(it) for it in wrapper.parameters() if it.requires_grad}

    def freeze(self, parameter: Any, is_frozen: bool) -> None:
        if is_frozen and not self._may_leave_out:
            raise UnsupportedError(
                "The host's DistributedDataParallel needs every gradient, so no parameter can be "
                "frozen. Switch on its option find_unused_parameters."
            )
        if not is_frozen and self._averaged is not None and id(parameter) not in self._averaged:
            raise UnsupportedError(
                "The host's DistributedDataParallel does not average a parameter that was frozen "
                "when training began, so it cannot be thawed. Freeze it from a hook instead."
            )
        super().freeze(parameter, is_frozen)


class HostedStep(TorchStep):
    """The gradients and the learning rates. The optimizer's state and options are the host's."""

    def __init__(self, optimizer: Any, engine: HostedEngine) -> None:
        parts = engine.weights, engine.tensors, engine.ranks
        EagerStep.__init__(self, optimizer, *parts, scales_loss=False)

    def settings(self) -> dict[str, Any]:
        return {}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        return None


class HostedEngine(TorchEngine):
    """With `hides_weights`, as under FSDP or DeepSpeed, it is as if the model had none."""

    weights: HostedWeights

    def __init__(self, model: Any, options: EngineOptions, *, hides_weights: bool) -> None:
        seen = torch.nn.Module() if hides_weights else model
        super().__init__(seen, options)
        self.weights = HostedWeights(seen, self.tensors)
        self.weights.model = model

    def check_layout(self, *, divides_data: bool, training: bool) -> None:
        if self.shared_samples is None:
            super().check_layout(divides_data=divides_data, training=training)

    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[str, ...] | None) -> HostedStep:
        self.main_step = HostedStep(optimizer, self)
        return self.main_step
