"""The PyTorch backend for a model whose modes, ranks and updates another trainer controls."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hookcore import UnsupportedError
from hookcore.backends.torch._step import TorchStep
from hookcore.backends.torch._trainer import TorchEngine
from hookcore.backends.torch._weights import TorchWeights
from hookcore.engine import EngineOptions, Scheduler


class HostedWeights(TorchWeights):
    is_hosts_pass = False
    """Whether the pass that begins is the host's, which then does to the model what it would."""
    training_modes: dict[str, bool] | None = None
    """What a checkpoint gets while the host has the model in evaluation mode."""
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

    def copy_from_main(self) -> None:
        return None

    def training(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext() if self.is_hosts_pass else super().evaluating()

    def keeping_buffers(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext() if self.is_hosts_pass else super().keeping_buffers()

    def modes(self) -> dict[str, bool]:
        return super().modes() if self.training_modes is None else self.training_modes


class HostedStep(TorchStep):
    """It shows the gradients, and hides the rates from the core: `HostedRates` has those."""

    is_scheduled = False

    def get_lrs(self) -> list[float]:
        return []

    def has_schedule(self) -> bool:
        return False

    def training(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    def settings(self) -> dict[str, Any]:
        return {}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        return None

    def scheduler(self, native: Any) -> Scheduler | None:
        if native is not None and self.is_scheduled:
            raise UnsupportedError(
                "The host steps a scheduler itself, so a hook cannot step one too. Use "
                "LrHook(factor=...), which multiplies the host's schedule."
            )
        return super().scheduler(native)


class HostedEngine(TorchEngine):
    weights: HostedWeights

    def __init__(self, model: Any, options: EngineOptions, *, is_scheduled: bool) -> None:
        super().__init__(model, options)
        self.weights, self._is_scheduled = HostedWeights(model, self.tensors), is_scheduled
        self.main_step: HostedStep | None = None

    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[str, ...] | None) -> HostedStep:
        step = self.main_step = HostedStep(
            optimizer, None, self.weights, self.tensors, self.ranks, scales_loss=False
        )
        step.is_scheduled = self._is_scheduled
        return step
