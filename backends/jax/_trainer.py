"""Binds the core's loop to JAX."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax
from flax import nnx

from hookcore import BaseTrainer, ConfigError
from hookcore._contracts.refusals import wrong_framework
from hookcore.backends.jax._compiled.forward import Forward
from hookcore.backends.jax._compiled.functions import Numbers, UserFunction
from hookcore.backends.jax._fuse.fused import (
    FusedOptimizerState,
    FusedStep,
    FusedTensors,
    FusedWeights,
)
from hookcore.backends.jax._fuse.queue import Queue
from hookcore.backends.jax._model.keys import JaxKeys
from hookcore.backends.jax._model.nnx_state import NnxState
from hookcore.backends.jax._model.statistics import plain_means
from hookcore.backends.jax._model.structure import split
from hookcore.backends.jax._optax.selection import Selection
from hookcore.backends.jax._optimizer import OptimizerState
from hookcore.backends.jax._profiler import JaxProfiler
from hookcore.backends.jax._random import JaxRandom
from hookcore.backends.jax._ranks import join_ranks
from hookcore.backends.jax._sharding.placement import Placement
from hookcore.backends.jax._step import JaxStep
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.backends.jax._weights import JaxWeights
from hookcore.backends.jax._writer import JaxWriter
from hookcore.engine import Engine, EngineOptions, Profiler, Row, Stateful, Step


class Trainer(BaseTrainer):
    """Trains a `flax.nnx.Module` or a pytree with an optax transformation. See `BaseTrainer`.

    A loss function that has a parameter named `key` gets a fresh PRNG key for each batch. One
    that has `state` gets the trainer's, and in training returns the new one under "state".
    `device` may also be a `jax.sharding.Mesh`; "auto" uses all devices.
    """

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        engine = JaxEngine(model, options, lambda: self._dispatcher.running())
        engine.weights.count_steps = lambda: self.step
        return engine

    def describe(self) -> str:
        """List the hooks that run at each stage, in order; with `time_hooks`, also their times.

        With `fuse`, also what has made the queue run, the most frequent first.
        """
        takers = [hook.name for hook in self._dispatcher.takers("before_update")]
        fusing = cast(JaxEngine, self._engine).describe_queue(takers)
        return "\n".join(filter(None, [super().describe(), fusing]))

    @property
    def opt_state(self) -> Any:
        """A copy of the optax state."""
        return cast(JaxStep, self._state.optimizers.main()).opt_state()

    @property
    def state(self) -> Any:
        """The current value of `Trainer(state=...)`. Changes to it take effect."""
        return cast(JaxWeights, self._engine.weights).get_state()

    @state.setter
    def state(self, state: Any) -> None:
        cast(JaxWeights, self._engine.weights).set_state(state)


class JaxEngine(Engine):
    name = "jax"
    shares_weights = traces = True
    tensors: JaxTensors
    weights: JaxWeights
    random: JaxRandom
    writer: JaxWriter

    def __init__(
        self, model: Any, options: EngineOptions, running_hook: Callable[[], str | None]
    ) -> None:
        self._precision, self._fuse = options.precision, options.fuse
        structure, leaves = split(model, options.state)
        if not structure.parameters:
            expected = "a flax.nnx.Module or a pytree, with floating-point parameters"
            raise wrong_framework("model", model, self.name, expected)
        self.ranks = join_ranks()
        self._placement = Placement(
            options.device, leaves, self.ranks, deterministic=options.deterministic
        )
        # A hook may read a result on one rank, which could not run the queue without the others.
        is_fused = options.fuse > 1 and self.ranks.world_size == 1
        self._queue = Queue(options.fuse, running_hook) if is_fused else None
        if self._queue is None:
            self.tensors = JaxTensors(self._placement)
            self.weights = JaxWeights(model, options.state, self._placement)
        else:
            self.tensors = FusedTensors(self._placement, self._queue)
            self.weights = FusedWeights(model, options.state, self._placement, self._queue)
        self.tensors.waits_for = self.weights.latest_leaves
        self.random = JaxRandom()
        self.writer = JaxWriter(self.ranks)
        self.writer.sharded = self.weights.sharded
        self._steps, self._values = 0, Numbers()
        self._predictor: tuple[Any, Forward] | None = None

    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[Any, ...] | None) -> Step:
        optimizers = list(optimizer) if type(optimizer) in (list, tuple) else [optimizer]
        for one in optimizers:
            _check_optimizer(one)
        self._steps += 1
        # One key for all ranks: it draws for the combined batch, so their samples differ.
        key = jax.random.fold_in(
            jax.random.key(self.ranks.broadcast(self.random.get())), self._steps
        )
        selection = Selection(trains, len(optimizers))
        queue = self._queue
        make_step = JaxStep if queue is None else partial(FusedStep, queue)
        make_state = OptimizerState if queue is None else partial(FusedOptimizerState, queue)
        return make_step(
            optimizer,
            make_state(optimizers, selection, self.weights, self._placement),
            None if loss_fn is None else UserFunction(loss_fn, self._precision, train=True),
            self.weights,
            self.tensors,
            self._values,
            key,
            scales_loss=self._precision == "fp16",
        )

    def keys(self, steps: Collection[Step]) -> JaxKeys:
        return JaxKeys(self.weights, steps, self._placement)

    def describe_queue(self, before_update: list[str]) -> str:
        if self._queue is not None:
            return self._queue.describe(before_update)
        return f"fuse={self._fuse}: no effect on several processes" * (self._fuse > 1)

    def evaluator(self, fn: Any) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        return self._forward(fn).evaluate

    def predictor(self, fn: Any) -> Callable[[Any, int], Any]:
        if self._predictor is None or self._predictor[0] is not fn:
            self._predictor = (fn, self._forward(fn))  # kept, so that it compiles once
        return self._predictor[1].predict

    def statistician(self, fn: Any) -> Callable[[Iterator[Any]], dict[str, Any]]:
        return partial(plain_means, self._forward(fn, train=True), self.weights, self.tensors)

    def flop_counter(self, fn: Any, step: Step) -> Callable[[Any], float]:
        forward = self._forward(fn, train=True)
        return lambda batch: forward.flops(batch, step.trained_names() or ())

    def device_names(self) -> list[str]:
        mesh = self.tensors.where.mesh
        return [it.device_kind for it in (mesh.local_devices if mesh else [self.tensors.device])]

    def _forward(self, fn: Any, *, train: bool = False) -> Forward:
        function = UserFunction(fn, self._precision, train=train)
        return Forward(function, self.weights, self.tensors, self.random, self._values)

    def set_values(self, values: Mapping[str, float]) -> None:
        self._values.set(values)

    def stateful(self, thing: Any) -> Stateful | None:
        return NnxState(thing) if isinstance(thing, nnx.Pytree) else None

    def profiler(self, folder: Path) -> Profiler:
        return JaxProfiler(folder, self.tensors)


def _check_optimizer(optimizer: Any) -> None:
    if isinstance(optimizer, nnx.Optimizer):
        raise ConfigError(
            "Pass the optax transformation itself (optimizer.tx), not an nnx.Optimizer: the "
            "trainer keeps its state."
        )
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        expected = "an optax transformation, such as optax.adamw(1e-3)"
        raise wrong_framework("optimizer", optimizer, "jax", expected)
