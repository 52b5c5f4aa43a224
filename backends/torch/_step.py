"""Backward and step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hookcore import ConfigError
from hookcore.backends.torch import _optimizer, _private
from hookcore.backends.torch._replicas import TorchReplicas
from hookcore.backends.torch._sharding import is_sharded, local, whole
from hookcore.backends.torch._tensors import TorchTensors
from hookcore.backends.torch._weights import TorchWeights
from hookcore.engine import Communicator, EagerStep, Scheduler, plateau_scheduler, wrong_framework


class TorchStep(EagerStep):
    weights: TorchWeights
    tensors: TorchTensors

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        loss_fn: Any,
        weights: TorchWeights,
        tensors: TorchTensors,
        ranks: Communicator,
        scales_loss: bool,
    ) -> None:
        super().__init__(optimizer, weights, tensors, ranks, scales_loss=scales_loss)
        self.refuse_closure(loss_fn)
        if optimizer.state and not weights.is_sharded:  # the model may just have moved
            optimizer.load_state_dict(optimizer.state_dict())
        self.forward = partial(loss_fn, weights.model) if loss_fn else self.no_loss
        if weights.wrapper is not None:
            self.rely_on_users_wrapper([it for it in weights.root.parameters() if it.requires_grad])
        elif weights.is_sharded:
            self.rely_on_users_wrapper(list(filter(is_sharded, self.parameters())))
        elif ranks.world_size > 1 and loss_fn is not None:
            self.replicate(TorchReplicas(self.parameters, weights, tensors))

    def resume_differences(self) -> list[str]:
        wrapper = self.weights.wrapper
        if wrapper is None or wrapper.find_unused_parameters or self.ranks.world_size <= 2:
            return []
        return [
            "DistributedDataParallel adds gradients in another order in its first step "
            "(find_unused_parameters=True prevents that)"
        ]

    def parameters(self) -> list[Any]:
        return [it for group in self.optimizer.param_groups for it in group["params"]]

    def backpropagate(self, loss: Any) -> None:
        if not loss.requires_grad:
            raise self.no_gradient()
        loss.backward()

    @contextmanager
    def without_sync(self) -> Iterator[None]:
        if self.weights.wrapper is not None:
            with self.weights.wrapper.no_sync():
                yield
            return
        sharded = self.weights.sharded_modules() if self.weights.is_sharded else []
        for module in sharded:
            module.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for module in sharded:
                module.set_requires_gradient_sync(True, recurse=False)

    def zero_gradients(self) -> None:
        if type(self.optimizer).zero_grad is not torch.optim.Optimizer.zero_grad:
            self.optimizer.zero_grad()
            return
        for group in self.optimizer.param_groups:  # the same, without its profiler annotation
            for parameter in group["params"]:
                parameter.grad = None

    def _gradients(self) -> list[torch.Tensor]:
        return [it.grad for it in self.parameters() if it.grad is not None]

    def scale_gradients(self, factor: Any) -> None:
        gradients = self._gradients()
        if gradients:
            _private.multiply_all_(list(map(local, gradients)), factor)

    def norm(self) -> Any:
        dense = [it.coalesce().values() if it.is_sparse else it for it in self._gradients()]
        return whole(torch.nn.utils.get_total_norm(dense))

    def clip_gradients(self) -> None:
        if self.options.clip_norm is not None:
            self.scale_gradients((self.options.clip_norm / (self.norm() + 1e-6)).clamp(max=1.0))
        if (limit := self.options.clip_value) is not None:
            for gradient in self._gradients():
                local(gradient).clamp_(-limit, limit)

    def get_lrs(self) -> list[float]:
        try:
            return [float(group["lr"]) for group in self.optimizer.param_groups]
        except (KeyError, TypeError):  # an optimizer that chooses its own step size
            return []

    def set_lrs(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def scheduler(self, native: Any) -> Scheduler | None:
        if native is None:
            return None
        if isinstance(native, ReduceLROnPlateau):
            raise plateau_scheduler(native)
        if not all(hasattr(native, it) for it in ("step", "state_dict", "load_state_dict")):
            raise wrong_framework("scheduler", native, "torch", "a torch LRScheduler")
        if getattr(native, "optimizer", self.optimizer) is not self.optimizer:
            raise ConfigError("The scheduler was built for another optimizer than the trainer's.")
        return native  # type: ignore[no-any-return]

    def optimizer_state(self) -> dict[str, Any]:
        return _optimizer.save(self.optimizer, self.parameter_names())

    def check_optimizer_state(self, state: dict[str, Any]) -> None:
        _optimizer.check(self.optimizer, self.parameter_names(), state)

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        _optimizer.load(self.optimizer, self.parameter_names(), state)
