"""Backward and step."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hookcore import ConfigError
from hookcore._contracts.refusals import plateau_scheduler, wrong_framework
from hookcore._eager.schedulers import EagerScheduler, Schedulers
from hookcore._eager.step import EagerStep
from hookcore.backends.torch import _private
from hookcore.backends.torch._distributed.replicas import TorchReplicas
from hookcore.backends.torch._distributed.sharding import by_layout, is_sharded, local, whole
from hookcore.backends.torch._optimizer import OptimizerState, load_in_place
from hookcore.backends.torch._tensors import TorchTensors
from hookcore.backends.torch._weights import TorchWeights
from hookcore.engine import Communicator, Scheduler


class TorchStep(EagerStep):
    weights: TorchWeights
    tensors: TorchTensors

    def __init__(
        self,
        optimizer: Any,
        loss_fn: Any,
        weights: TorchWeights,
        tensors: TorchTensors,
        ranks: Communicator,
        scales_loss: bool,
        data_ranks: Communicator | None = None,
    ) -> None:
        super().__init__(
            optimizer, weights, tensors, ranks, scales_loss=scales_loss, data_ranks=data_ranks
        )
        self.refuse_closure(loss_fn)
        self._states = [OptimizerState(it, tensors, self.by_name) for it in self.optimizers]
        self._is_scheduled = False
        if ranks.world_size > 1 and loss_fn is not None and not weights.is_sharded:
            _bring_along(self._outside().values(), tensors.device)
        for it in self.optimizers:  # the model may just have moved
            if (
                isinstance(it, torch.optim.Optimizer)
                and _lies_elsewhere(it)
                and not weights.is_sharded
            ):
                load_in_place(it, it.state_dict())
        self.forward = partial(loss_fn, weights.model) if loss_fn else self.no_loss
        if weights.wrapper is not None:
            self.rely_on_users_wrapper(_private.managed_by(weights.wrapper))
        elif weights.is_sharded:
            self.rely_on_users_wrapper(self.averaged_by_the_model())
        elif ranks.world_size > 1 and loss_fn is not None:
            self.replicate(TorchReplicas(self.parameters, weights, tensors))
        if self._wrapped is not None and ranks.world_size > 1 and loss_fn is not None:
            self.start_alike(self.parameters())

    def broadcast(self, parameters: list[Any]) -> None:
        if plain := [it.detach() for it in parameters if not is_sharded(it)]:
            _private.broadcast_all(plain)

    def average_gradients(self, parameters: list[Any]) -> None:
        average_over(None, [it for it in parameters if not is_sharded(it)], self.tensors.device)

    def averaged_by_the_model(self) -> list[Any]:
        return list(filter(is_sharded, self.weights.root.parameters()))

    def resume_differences(self) -> list[str]:
        wrapper = self.weights.wrapper
        if wrapper is None or wrapper.find_unused_parameters or self.ranks.world_size <= 2:
            return []
        return [
            "DistributedDataParallel adds gradients in another order in its first step "
            "(find_unused_parameters=True prevents that)"
        ]

    def parameters(self) -> list[Any]:
        return [it for group in self._groups() for it in group["params"]]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for it in self.optimizers for group in it.param_groups]

    def backpropagate(self, loss: Any) -> None:
        if not loss.requires_grad:
            raise self.no_gradient()
        loss.backward()

    def masked(self, gradient: Any, is_void: Any) -> Any:
        is_void = is_void.to(gradient.device)
        if not gradient.is_sparse:
            return gradient.masked_fill(is_void, 0)
        indices, values = _private.entries_of(gradient)
        kept = values.masked_fill(is_void, 0)
        return torch.sparse_coo_tensor(indices, kept, gradient.shape, check_invariants=False)

    @contextmanager
    def without_sync(self) -> Iterator[None]:
        if self.weights.wrapper is not None:
            with self.weights.wrapper.no_sync():
                yield
            return
        # Only the sum over replicas waits. Unscattered, each rank would hold the whole gradient.
        sharded = self.weights.sharded_modules() if self.weights.is_sharded else []
        for module in sharded:
            module.set_requires_all_reduce(False, recurse=False)
        try:
            yield
        finally:
            for module in sharded:
                module.set_requires_all_reduce(True, recurse=False)

    def zero_gradients(self) -> None:
        for optimizer in self.optimizers:
            if type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad:
                optimizer.zero_grad()
                continue
            for group in optimizer.param_groups:  # the same, without its profiler annotation
                for parameter in group["params"]:
                    parameter.grad = None

    def _gradients(self) -> list[torch.Tensor]:
        return [it.grad for it in self.parameters() if it.grad is not None]

    def scale_gradients(self, factor: Any) -> None:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for gradient in map(local, self._gradients()):
            by_device.setdefault(gradient.device, []).append(gradient)
        for device, gradients in by_device.items():
            own = factor.to(device) if isinstance(factor, torch.Tensor) else factor
            _private.multiply_all_(gradients, own)

    def replace_gradient(self, gradient: Any, new: Any) -> None:
        if not gradient.is_sparse:
            super().replace_gradient(gradient, new)
        elif new is not gradient:
            gradient.copy_(new if new.is_sparse else new.to_sparse(gradient.sparse_dim()))

    def norm(self) -> Any:
        dense = [it.coalesce().values() if it.is_sparse else it for it in self._gradients()]
        total_norm = torch.nn.utils.get_total_norm
        if not self.weights.is_sharded:
            return whole(total_norm(dense))
        # One for each mesh and placement, since PyTorch cannot mix them.
        return total_norm(
            [whole(total_norm(it).to(self.tensors.device)) for it in by_layout(dense)]
        )

    def clip_gradients(self) -> Any:
        norm = None
        if self.options.clip_norm is not None:
            norm = self.norm()
            self.scale_gradients((self.options.clip_norm / (norm + 1e-6)).clamp(max=1.0))
        if (limit := self.options.clip_value) is not None:
            for it in self.parameters():
                if it.grad is not None and it.grad.is_sparse:
                    it.grad = it.grad.coalesce()  # a row's parts must be added up first
                    it.grad.values().clamp_(-limit, limit)
                elif it.grad is not None:
                    gradient = local(it.grad)
                    real = torch.view_as_real(gradient) if gradient.is_complex() else gradient
                    real.clamp_(-limit, limit)
        return norm

    def get_lrs(self) -> list[float]:
        try:
            return [float(group["lr"]) for group in self._groups()]
        except (KeyError, TypeError):  # an optimizer that chooses its own step size
            return []

    def lr(self) -> float | None:
        groups = self.optimizers[0].param_groups
        is_plain = len(self.optimizers) == len(groups) == 1 and type(groups[0].get("lr")) is float
        return groups[0]["lr"] if is_plain else super().lr()

    def set_lrs(self, rates: list[float]) -> None:
        for group, rate in zip(self._groups(), rates, strict=True):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def scheduler(self, native: Any) -> Scheduler | None:
        if native is None:
            return None
        self._is_scheduled = True
        if isinstance(native, list | tuple):
            return Schedulers([self._adapted(it) for it in native])
        return self._adapted(native)

    def _adapted(self, native: Any) -> Scheduler:
        if isinstance(native, ReduceLROnPlateau):
            raise plateau_scheduler(native)
        if not all(hasattr(native, it) for it in ("step", "state_dict", "load_state_dict")):
            raise wrong_framework("scheduler", native, "torch", "a torch LRScheduler")
        theirs = getattr(native, "optimizer", self.optimizers[0])
        if not any(group is own for group in theirs.param_groups for own in self._groups()):
            raise ConfigError("The scheduler was built for another optimizer than the trainer's.")
        return EagerScheduler(native, self.tensors).check()

    def has_schedule(self) -> bool:
        return any("initial_lr" in group for group in self._groups())

    def idle_scheduler(self) -> str | None:
        if self._is_scheduled or not self.has_schedule():
            return None
        # An optimizer does not know its schedulers, and a hook may be stepping one.
        found = [it for it in gc.get_objects() if issubclass(type(it), LRScheduler)]
        own = [it for it in found if getattr(it, "optimizer", None) in self.optimizers]
        is_idle = own and all(getattr(it, "last_epoch", 1) <= 0 for it in own)
        return type(own[0]).__name__ if is_idle else None

    def settings(self) -> dict[str, Any]:
        each = zip(self.prefixes(), self._states, strict=True)
        return {prefix + key: it for prefix, own in each for key, it in own.settings().items()}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        for prefix, own in zip(self.prefixes(), self._states, strict=True):
            own.set_settings(
                {k[len(prefix) :]: it for k, it in settings.items() if k.startswith(prefix)}
            )

    def optimizer_state(self) -> dict[str, Any]:
        return self.for_each([it.save() for it in self._states])

    def check_optimizer_state(self, state: dict[str, Any]) -> None:
        for own, saved in zip(self._states, self.each_of(state), strict=True):
            own.check(saved)

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        for own, saved in zip(self._states, self.each_of(state), strict=True):
            own.load(saved)


def average_over(group: Any, parameters: list[Any], device: torch.device) -> None:
    """This rank's parts of their gradients. One that it lacks counts as zeros."""
    for dtype in dict.fromkeys(it.dtype for it in parameters):  # one message for each
        alike = [it for it in parameters if it.dtype == dtype]
        for it in alike:
            it.grad = torch.zeros_like(it) if it.grad is None else it.grad
        own = [local(it.grad) for it in alike]
        joined = torch.cat([it.to_dense().flatten().to(device) for it in own])
        torch.distributed.all_reduce(
            joined.div_(torch.distributed.get_world_size(group)), group=group
        )
        means = joined.split([it.numel() for it in own])
        for it, gradient, mean in zip(alike, own, means, strict=True):
            if gradient.is_sparse:
                it.grad = mean.view(it.shape).to(it.device).to_sparse(1)
            else:
                gradient.copy_(mean.view(gradient.shape))


def _bring_along(outside: Iterable[torch.Tensor], device: torch.device) -> None:
    """Parameters outside the model, since DistributedDataParallel takes one kind of device."""
    for parameter in outside:
        if parameter.device.type != device.type:
            parameter.data, parameter.grad = parameter.data.to(device), None


def _lies_elsewhere(optimizer: torch.optim.Optimizer) -> bool:
    return any(
        isinstance(it, torch.Tensor) and it.ndim and it.device != parameter.device
        for parameter, state in getattr(optimizer, "state", {}).items()
        if isinstance(state, dict) and isinstance(parameter, torch.Tensor)
        for it in state.values()
    )
