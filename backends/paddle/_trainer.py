"""Binds the core's loop to PaddlePaddle."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle

from hookcore import BaseTrainer, UnsupportedError
from hookcore._contracts.refusals import wrong_framework
from hookcore._data.random_state import RandomState
from hookcore._eager.model import EagerEngine
from hookcore._eager.schedulers import SchedulerState
from hookcore.backends.paddle import _flops
from hookcore.backends.paddle._compiling import compiled
from hookcore.backends.paddle._data import source_for
from hookcore.backends.paddle._optimizer import LayerState, OptimizerState
from hookcore.backends.paddle._profiler import PaddleProfiler
from hookcore.backends.paddle._random import PaddleRandom
from hookcore.backends.paddle._ranks import join_ranks
from hookcore.backends.paddle._step import PaddleStep
from hookcore.backends.paddle._tensors import PaddleTensors, at_precision, choose_device
from hookcore.backends.paddle._weights import PaddleWeights
from hookcore.backends.paddle._writer import PaddleWriter
from hookcore.engine import Engine, EngineOptions, Profiler, Source, Stateful, Step

_SCHEMES = ("GroupShardedStage2", "GroupShardedStage3", "PipelineLayer", "MetaParallelBase")


class Trainer(BaseTrainer):
    """Trains a `paddle.nn.Layer` with a `paddle.optimizer.Optimizer`. See `BaseTrainer`."""

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        return PaddleEngine(model, options)


class PaddleEngine(EagerEngine):
    name = "paddle"
    tensors: PaddleTensors
    weights: PaddleWeights

    def __init__(self, model: Any, options: EngineOptions) -> None:
        if not isinstance(model, paddle.nn.Layer):
            raise wrong_framework("model", model, self.name, "a paddle.nn.Layer")
        self.take_options(options)
        self.ranks = join_ranks()
        device = choose_device(options)
        keeps_float64 = any(it.dtype == paddle.float64 for it in model.parameters())
        self.tensors = PaddleTensors(device, keeps_float64=keeps_float64)
        self.weights = PaddleWeights(model, self.tensors)
        self.random = PaddleRandom(device)
        self.writer = PaddleWriter(self.ranks)

    def at_precision(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return at_precision(fn, self.options.precision)

    def count_flops(self, loss: Callable[[], Any]) -> float:
        return _flops.count(loss, self.weights.model)

    def device_names(self) -> list[str]:
        device = self.tensors.device
        return [paddle.device.cuda.get_device_name(device) if device.startswith("gpu") else device]

    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[str, ...] | None) -> Step:
        for it in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
            if not isinstance(it, paddle.optimizer.Optimizer):
                raise wrong_framework("optimizer", it, self.name, "a paddle.optimizer.Optimizer")
        if loss_fn is not None:
            self._refuse_other_schemes()
            static = compiled(loss_fn, self.weights.root) if self.options.compile else None
            loss_fn = self.at_precision(self.with_arguments(loss_fn, train=True, compiled=static))
        scales_loss = self.options.precision == "fp16"
        step = PaddleStep(optimizer, loss_fn, self.weights, self.tensors, self.ranks, scales_loss)
        step.random = RandomState(self.random)
        step.check_parameters(trains)
        return step

    def _refuse_other_schemes(self) -> None:
        model = self.weights.model
        names = {kind.__name__ for it in model.sublayers(True) for kind in type(it).__mro__}
        is_split = any(
            getattr(it, "is_distributed", False) or it.is_dist() for it in model.parameters()
        )
        scheme = next((it for it in _SCHEMES if it in names), "tensor parallelism" * is_split)
        if scheme and self.ranks.world_size > 1:
            raise UnsupportedError(
                f"The model uses {scheme}, and on Paddle hookcore supports only data parallelism. "
                "Give the trainer the plain model, or use HookCallback in the auto-parallel Engine."
            )

    def source(self, data: Any, *, training: bool, shard: bool) -> Source | None:
        return source_for(data, self, training=training, shard=shard)

    def stateful(self, thing: Any) -> Stateful | None:
        if isinstance(thing, paddle.optimizer.Optimizer):
            state = OptimizerState(thing, self.tensors)
            state.watch()
            return state
        if isinstance(thing, paddle.optimizer.lr.LRScheduler):
            return SchedulerState(thing, self.tensors)
        return LayerState(thing) if hasattr(thing, "set_state_dict") else None

    def profiler(self, folder: Path) -> Profiler:
        return PaddleProfiler(folder, self.ranks.rank)
