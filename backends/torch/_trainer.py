"""Binds the core's loop to PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hookcore import BaseTrainer, UnsupportedError
from hookcore._contracts.refusals import wrong_framework
from hookcore._data.random_state import RandomState
from hookcore._eager.model import EagerEngine
from hookcore._eager.schedulers import SchedulerState
from hookcore.backends.torch import _flops
from hookcore.backends.torch._accelerate.accumulator import accumulator_for
from hookcore.backends.torch._data import source_for
from hookcore.backends.torch._devices import (
    at_precision,
    choose_device,
    make_deterministic,
    other_devices,
)
from hookcore.backends.torch._distributed.layout import Layout
from hookcore.backends.torch._distributed.mesh_step import MeshStep, start_alike
from hookcore.backends.torch._distributed.schemes import (
    refuse_a_stage,
    refuse_parts_of_a_model,
    shares_samples,
    unsupported_wrapper,
)
from hookcore.backends.torch._optimizer import RegisteredOptimizer, is_optimizer
from hookcore.backends.torch._profiler import TorchProfiler
from hookcore.backends.torch._random import GeneratorState, TorchRandom
from hookcore.backends.torch._ranks import join_ranks
from hookcore.backends.torch._step import TorchStep
from hookcore.backends.torch._tensors import TorchTensors
from hookcore.backends.torch._weights import TorchWeights
from hookcore.backends.torch._writer import TorchWriter
from hookcore.engine import Accumulator, Engine, EngineOptions, Profiler, Source, Stateful, Step


class Trainer(BaseTrainer):
    """Trains a `torch.nn.Module` with a `torch.optim.Optimizer`. See `BaseTrainer`."""

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        return _OwnEngine(model, options)


class TorchEngine(EagerEngine):
    name = "torch"
    tensors: TorchTensors
    weights: TorchWeights
    _make_step: Callable[..., TorchStep] = TorchStep

    def __init__(self, model: Any, options: EngineOptions) -> None:
        if not isinstance(model, torch.nn.Module):
            raise wrong_framework("model", model, self.name, "a torch.nn.Module")
        if refusal := unsupported_wrapper(model):
            raise UnsupportedError(refusal)
        self.take_options(options)
        if options.deterministic:
            make_deterministic(model)
        device = choose_device(model, options)
        self.ranks = join_ranks(device)
        keeps_float64 = any(it.dtype == torch.float64 for it in model.parameters())
        self.tensors = TorchTensors(device, keeps_float64=keeps_float64)
        self.weights = TorchWeights(model, self.tensors)
        self.random = TorchRandom(device, other_devices(model, device))
        sharded = self.weights.tensors if self.weights.is_sharded else None
        self.writer = TorchWriter(
            self.ranks, device, sharded=sharded, extra_state=self.weights.extra_state_checksums
        )

    def flop_counter(self, fn: Any, step: Step) -> Callable[[Any], float]:
        if self.weights.is_sharded:
            raise UnsupportedError("The FLOPs of a sharded model cannot be counted.")
        return super().flop_counter(fn, step)

    def count_flops(self, loss: Callable[[], Any]) -> float:
        return _flops.count(loss, self.weights.model)

    def device_names(self) -> list[str]:
        device = self.tensors.device
        return [torch.cuda.get_device_name(device) if device.type == "cuda" else device.type]

    def at_precision(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return at_precision(fn, self.tensors.device, self.options.precision)

    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[str, ...] | None) -> Step:
        for it in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
            if not is_optimizer(it):
                raise wrong_framework("optimizer", it, self.name, "a torch.optim.Optimizer")
        if loss_fn is not None:
            compiled = torch.compile(loss_fn) if self.options.compile else None
            loss_fn = self.at_precision(self.with_arguments(loss_fn, train=True, compiled=compiled))
        scales_loss = self.options.precision == "fp16"
        step = self._make_step(
            optimizer, loss_fn, self.weights, self.tensors, self.ranks, scales_loss
        )
        step.random = RandomState(self.random)
        step.check_parameters(trains)
        return step

    def check_layout(self, *, divides_data: bool, training: bool) -> None:
        if divides_data and shares_samples(self.weights.root, self.ranks.world_size):
            raise UnsupportedError(
                "The model uses tensor parallelism, or another scheme in which ranks work on the "
                "same samples, and hookcore would give each rank different ones. Use fully_shard "
                "alone, or divide the data yourself and wrap it in hookcore.PerRank."
            )

    def source(self, data: Any, *, training: bool, shard: bool) -> Source | None:
        return source_for(data, self, training=training, shard=shard)

    def accumulator(self, step: Step, train_data: Any) -> Accumulator | None:
        return accumulator_for(step, train_data) if isinstance(step, TorchStep) else None

    def stateful(self, thing: Any) -> Stateful | None:
        if isinstance(thing, torch.optim.Optimizer):
            return RegisteredOptimizer(thing)
        is_scheduler = isinstance(thing, torch.optim.lr_scheduler.LRScheduler)
        return SchedulerState(thing, self.tensors) if is_scheduler else None

    def generator(self, thing: Any) -> Stateful | None:
        return GeneratorState(thing) if isinstance(thing, torch.Generator) else None

    def profiler(self, folder: Path) -> Profiler:
        return TorchProfiler(folder, self.ranks.rank)


class _OwnEngine(TorchEngine):
    """For hookcore's own loop, which follows the model's layout. A host follows it by itself."""

    def __init__(self, model: Any, options: EngineOptions) -> None:
        super().__init__(model, options)
        if self.ranks.world_size == 1:
            return
        root = self.weights.root
        refuse_parts_of_a_model(root, self.ranks)
        if self.weights.is_sharded:
            layout = Layout(root, self.ranks)
            self.shared_samples = layout.shared_samples
            self._make_step = partial(MeshStep, layout=layout)
            start_alike(self.weights, layout, self.tensors.device)

    def check_layout(self, *, divides_data: bool, training: bool) -> None:
        if training:  # a pipeline may have been built after the trainer
            refuse_a_stage(self.weights.root)
