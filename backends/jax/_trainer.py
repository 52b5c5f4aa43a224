"""Binds the core's loop to JAX."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import jax
from flax import nnx

from hookcore import BaseTrainer, ConfigError
from hookcore.backends.jax._forward import Forward
from hookcore.backends.jax._optimizer import NnxState
from hookcore.backends.jax._placement import Placement
from hookcore.backends.jax._profiler import JaxProfiler
from hookcore.backends.jax._random import JaxRandom
from hookcore.backends.jax._ranks import join_ranks
from hookcore.backends.jax._step import JaxStep
from hookcore.backends.jax._structure import split
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.backends.jax._weights import JaxWeights
from hookcore.backends.jax._writer import JaxWriter
from hookcore.engine import Engine, EngineOptions, Profiler, Row, Stateful, Step, wrong_framework


class Trainer(BaseTrainer):
    """Trains a `flax.nnx.Module` or a pytree with an optax transformation. See `BaseTrainer`.

    A loss function that has a parameter named `key` gets a fresh PRNG key for each batch.
    `device` may also be a `jax.sharding.Mesh`; "auto" uses all devices.
    """

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        return JaxEngine(model, options)

    @property
    def opt_state(self) -> Any:
        """A copy of the optax state."""
        return cast(JaxStep, self._state.optimizers.main()).optimizer_state.tree()


class JaxEngine(Engine):
    name = "jax"
    tensors: JaxTensors
    weights: JaxWeights
    random: JaxRandom

    def __init__(self, model: Any, options: EngineOptions) -> None:
        self._precision = options.precision
        structure, leaves = split(model)
        if not structure.parameters:
            expected = "a flax.nnx.Module or a pytree, with floating-point parameters"
            raise wrong_framework("model", model, self.name, expected)
        self.ranks = join_ranks()
        self._placement = Placement(options.device, leaves, self.ranks)
        self.tensors = JaxTensors(self._placement)
        self.weights = JaxWeights(model, self._placement)
        self.tensors.waits_for = self.weights.latest_leaves
        self.random = JaxRandom()
        self.writer = JaxWriter(self.ranks)
        self._steps = 0
        self._predictor: tuple[Any, Forward] | None = None

    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[str, ...] | None) -> Step:
        if isinstance(optimizer, nnx.Optimizer):
            raise ConfigError(
                "Pass the optax transformation itself (optimizer.tx), not an nnx.Optimizer: the "
                "trainer keeps its state."
            )
        if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
            expected = "an optax transformation, such as optax.adamw(1e-3)"
            raise wrong_framework("optimizer", optimizer, self.name, expected)
        self._steps += 1
        # One key for all ranks: it draws for the combined batch, so their samples differ.
        key = jax.random.fold_in(
            jax.random.key(self.ranks.broadcast(self.random.get())), self._steps
        )
        return JaxStep(optimizer, loss_fn, trains, self.weights, self.tensors, self._precision, key)

    def evaluator(self, fn: Any) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        return self._forward(fn).evaluate

    def predictor(self, fn: Any) -> Callable[[Any, int], Any]:
        if self._predictor is None or self._predictor[0] is not fn:
            self._predictor = (fn, self._forward(fn))  # kept, so that it compiles once
        return self._predictor[1].predict

    def _forward(self, fn: Any) -> Forward:
        return Forward(fn, self.weights, self.tensors, self.random, self._precision)

    def stateful(self, thing: Any) -> Stateful | None:
        return NnxState(thing) if isinstance(thing, nnx.Pytree) else None

    def profiler(self, folder: Path) -> Profiler:
        return JaxProfiler(folder, self.tensors)
