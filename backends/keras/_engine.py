"""The hooks' access to a Keras model."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import keras

from hookcore import CheckpointError, UnsupportedError
from hookcore._data.outputs import make_row, named_outputs
from hookcore._data.sizes import leading_size
from hookcore.backends.keras import _private
from hookcore.backends.keras._backend import Backend
from hookcore.backends.keras._data import Epochs, KerasData
from hookcore.backends.keras._optimizer import KerasStep, optimizers_of
from hookcore.backends.keras._weights import KerasWeights
from hookcore.backends.keras._writer import KerasWriter
from hookcore.engine import (
    Communicator,
    Engine,
    Profiler,
    Random,
    Row,
    Source,
    Stateful,
    Step,
    Tensors,
)


def _backend_for(model: Any) -> Backend:
    if keras.backend.backend() == "jax":
        from hookcore.backends.keras._jax import JaxBackend

        return JaxBackend(model)
    from hookcore.backends.keras._torch import TorchBackend

    return TorchBackend(model)


class KerasRandom(Random):
    """What `keras.random` draws from without a seed, and PyTorch's state if that is in use: its
    loaders shuffle with it on any backend. Layers keep their own state, which is the model's."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def _of_torch(self) -> Random | None:
        if (torch := sys.modules.get("torch")) is None:
            return None
        from hookcore.backends.torch._random import TorchRandom

        device = self._backend.tensors.device
        return TorchRandom(device if isinstance(device, torch.device) else torch.device("cpu"))

    def seed(self, seed: int) -> None:
        _private.forget_global_seeds()  # Keras makes new ones, from Python's generator
        if of_torch := self._of_torch():
            of_torch.seed(seed)

    def get(self) -> Any:
        seeds, of_torch = _private.global_seeds(), self._of_torch()
        return {
            "keras": None if seeds is None else self._backend.tensors.to_numpy(seeds.value),
            "torch": of_torch and of_torch.get(),
        }

    def digest(self) -> int:
        seeds, of_torch = _private.global_seeds(), self._of_torch()
        own = 0 if seeds is None else int(self._backend.to_host(seeds.value)[0])
        return own ^ (of_torch.digest() if of_torch else 0)

    def set(self, state: Any) -> None:
        if state["keras"] is None:
            _private.forget_global_seeds()
        else:
            _private.global_seeds(create=True).assign(state["keras"].copy())
        if state["torch"] and (of_torch := self._of_torch()):
            of_torch.set(state["torch"])


class _Seeds:
    """For fingerprints: the state of the model's random layers."""

    def __init__(self, weights: KerasWeights, tensors: Tensors) -> None:
        self._weights, self._tensors = weights, tensors

    def take(self) -> Any:
        return [self._tensors.clone(it) for it in self._weights.seeds()]

    def read(self, taken: Sequence[Any]) -> list[int]:
        to_numpy = self._tensors.to_numpy
        return [zlib.crc32(b"".join(to_numpy(it).tobytes() for it in own)) for own in taken]


class _Variables:
    """For `register_state`: a further model, optimizer or metric."""

    def __init__(self, owner: Any, weights: KerasWeights) -> None:
        self._owner, self._weights = owner, weights

    def state_dict(self) -> list[Any]:
        return [it.value for it in self._owner.variables]

    def load_state_dict(self, state: list[Any]) -> None:
        variables = self._owner.variables
        if [tuple(it.shape) for it in variables] != [tuple(it.shape) for it in state]:
            raise CheckpointError(
                f"The saved variables do not fit this {type(self._owner).__name__}. Build it as "
                "it was, before the run starts."
            )
        for variable, value in zip(variables, state, strict=True):
            self._weights.assign(variable, value)


class KerasEngine(Engine):
    name = "keras"
    weights: KerasWeights

    def __init__(self, model: Any) -> None:
        self.backend = backend = _backend_for(model)
        self.tensors, self.ranks, self.random = (
            backend.tensors,
            Communicator(),
            KerasRandom(backend),
        )
        self.weights = KerasWeights(model, backend)
        self.writer = KerasWriter(self.ranks, backend.to_host, backend.from_host)
        self.main_step: KerasStep | None = None

    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[Any, ...] | None) -> Step:
        if self.main_step is not None:
            raise UnsupportedError(
                "Keras makes the updates itself, so a hook cannot add an optimizer. Give the model "
                "one as an attribute, and use it in train_step."
            )
        self.main_step = KerasStep(optimizers_of(self.backend.model), self.weights, self.backend)
        return self.main_step

    def evaluator(self, fn: Any) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        def evaluate(batch: Any, index: int) -> tuple[dict[str, Any], Row]:
            outputs = named_outputs(fn(self.backend.model, batch), self.tensors, training=False)
            return outputs, make_row(outputs, leading_size(batch), self.tensors)

        return evaluate

    def predictor(self, fn: Any) -> Callable[[Any, int], Any]:
        return lambda batch, index: fn(self.backend.model, batch)

    def profiler(self, folder: Path) -> Profiler:
        return self.backend.profiler(folder)

    def source(self, data: Any, *, training: bool, shard: bool) -> Source | None:
        return Epochs(data, self) if training and isinstance(data, KerasData) else None

    def keys(self, steps: Collection[Step]) -> _Seeds:
        return _Seeds(self.weights, self.tensors)

    def stateful(self, thing: Any) -> Stateful | None:
        has_variables = isinstance(thing, keras.Layer | keras.Optimizer | keras.Metric)
        return _Variables(thing, self.weights) if has_variables else None

    def generator(self, thing: Any) -> Stateful | None:
        if (torch := sys.modules.get("torch")) is None or not isinstance(thing, torch.Generator):
            return None
        from hookcore.backends.torch._random import GeneratorState

        return GeneratorState(thing)
