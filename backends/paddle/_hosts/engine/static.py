"""The backend under the auto-parallel Engine, whose state is variables of a static program.

No tensor can be made in static mode, so hooks get NumPy arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from safetensors.numpy import load_file, save_file

from hookcore import UnsupportedError
from hookcore._data.outputs import host_scalar, make_row
from hookcore._data.sizes import leading_size
from hookcore._io.pickles import ArrayUnpickler
from hookcore._io.tensor_files import write_safetensors
from hookcore.backends.paddle._data import source_for
from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.backends.paddle._hosts.engine import _private as _private_engine
from hookcore.backends.paddle._hosts.engine.static_step import StaticStep
from hookcore.backends.paddle._hosts.state import counting_apart
from hookcore.backends.paddle._optimizer import LayerState
from hookcore.backends.paddle._profiler import PaddleProfiler
from hookcore.backends.paddle._random import PaddleRandom
from hookcore.backends.paddle._writer import ArrayWrite
from hookcore.engine import (
    Average,
    Communicator,
    Engine,
    EngineOptions,
    PendingWrite,
    Profiler,
    Row,
    Source,
    Stateful,
    Step,
    Tensors,
    Weights,
    Writer,
)


def loss_in(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {"loss": float(np.mean(np.array(logs["loss"])))} if "loss" in logs else {}


def prediction_in(logs: Mapping[str, Any]) -> Any:
    outputs = [np.array(it) for it in logs["outputs"].values()]
    return outputs[0] if len(outputs) == 1 else outputs


class StaticEngine(Engine):
    name = "paddle"
    weights: _Variables

    def __init__(self, host: Any, options: EngineOptions) -> None:
        if paddle.distributed.get_world_size() > 1:
            raise UnsupportedError(
                "HookCallback runs in the auto-parallel Engine on one process only. For data "
                "parallelism, use paddle.Model or the Paddle Trainer."
            )
        if _private_engine.uses_pir(host):
            raise UnsupportedError(
                "HookCallback cannot read the auto-parallel Engine's PIR programs. Set "
                "FLAGS_enable_pir_api=0 before importing paddle."
            )
        if options != EngineOptions("auto", "fp32", False):
            raise UnsupportedError("The Engine's strategy sets the device and the precision.")
        self._host = host
        self.ranks, self.tensors, self.writer = Communicator(), _Arrays(), _ArrayFiles()
        self.weights, self.random = _Variables(host), PaddleRandom(self.tensors.device)

    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[str, ...] | None) -> Step:
        program = _private_engine.program_of(self._host, "train")
        self.main_step = StaticStep(optimizer, program, self.weights.scope, self.weights.variables)
        return self.main_step

    def evaluator(self, fn: Any) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        def evaluate(batch: Any, index: int) -> tuple[dict[str, Any], Row]:
            outputs = fn(self.weights.get_model(), batch)
            return outputs, make_row(outputs, leading_size(batch), self.tensors)

        return evaluate

    def predictor(self, fn: Any) -> Callable[[Any, int], Any]:
        raise UnsupportedError(
            "A hook cannot call the network of a static program. Use the Engine's own predict."
        )

    def source(self, data: Any, *, training: bool, shard: bool) -> Source | None:
        return source_for(data, self, training=training, shard=shard)

    def stateful(self, thing: Any) -> Stateful | None:
        if isinstance(thing, paddle.nn.Layer | paddle.optimizer.Optimizer):
            raise UnsupportedError("Only the network and the optimizer of the Engine can be saved.")
        return LayerState(thing) if hasattr(thing, "set_state_dict") else None

    def profiler(self, folder: Path) -> Profiler:
        return PaddleProfiler(folder, 0)


class _Arrays(Tensors):
    def __init__(self) -> None:
        self.device = paddle.get_device()

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"

    def to_device(self, batch: Any) -> Any:
        return batch

    def to_numpy(self, tensor: Any) -> Any:
        return np.array(tensor)

    def clone(self, tensor: Any) -> Any:
        return np.array(tensor)

    def keep_scalar(self, value: Any) -> Any:
        return host_scalar(value)

    def read(self, rows: Sequence[Any]) -> list[list[float]]:
        return [list(map(float, row)) for row in rows]

    def synchronize(self) -> None:
        """Fetching a step's loss has waited already."""


class _Variables(Weights):
    """The network's variables, under the names that they have in dynamic mode."""

    def __init__(self, host: Any) -> None:
        self._host, self._network = host, _private_engine.network_of(host)
        self.scope = paddle.static.global_scope()
        parameters = dict(self._network.named_parameters())
        held = {**parameters, **dict(self._network.named_buffers())}
        self.variables = {
            name: it.name
            for name, it in held.items()
            if _private_engine.read_variable(self.scope, it.name) is not None
        }
        statistics = ("_mean", "_variance")  # frozen parameters of the normalisation layers
        self._parameters = {it for it in parameters if it.rpartition(".")[2] not in statistics}
        if any(it.dtype == np.uint16 for it in self.tensors().values()):
            raise UnsupportedError(
                "NumPy has no bfloat16, so HookCallback cannot read this Engine's weights. Keep "
                'them in float32, as the AMP level "o1" does.'
            )

    def get_model(self) -> Any:
        return self._network

    def tensors(self) -> dict[str, Any]:
        read = _private_engine.read_variable
        return {name: read(self.scope, it) for name, it in self.variables.items()}

    def parameter_names(self) -> set[str]:
        return self._parameters & self.variables.keys()

    def load(self, values: Mapping[str, Any]) -> None:
        current = self.tensors()
        for name, value in values.items():
            value = np.asarray(value, current[name].dtype)
            _private_engine.write_variable(self.scope, self.variables[name], value)

    def average(self, *, include_buffers: bool) -> Average:
        return _Average(self, self.variables.keys() if include_buffers else self.parameter_names())

    def training(self) -> AbstractContextManager[None]:
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation has a program of its own, but shares the metrics."""
        return counting_apart(_private_fit.metrics_of(self._host))


class _Average(Average):
    def __init__(self, weights: Weights, blended: Collection[str]) -> None:
        self._weights, self._average = weights, weights.tensors()
        self._blended = {it for it in blended if self._average[it].dtype.kind == "f"}
        for name in self._blended:
            wide = np.promote_types(self._average[name].dtype, np.float32)
            self._average[name] = self._average[name].astype(wide)

    def update(self, decay: float) -> None:
        for name, weight in self._weights.tensors().items():
            if name in self._blended:
                self._average[name] += (weight - self._average[name]) * (1 - decay)
            else:
                self._average[name] = weight

    def tensors(self) -> dict[str, Any]:
        return dict(self._average)

    def load(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._average[name][...] = value


class _ArrayFiles(Writer):
    """The same files as the Paddle Trainer's, so that weights move between the two."""

    def snapshot(
        self, folder: Path, stem: str, tensors: dict[str, Any], *, shared: bool
    ) -> PendingWrite:
        copies = {name: np.array(it) for name, it in tensors.items()}
        return ArrayWrite(copies, folder / f"{stem}.pdparams")

    def read(self, folder: Path, stem: str) -> dict[str, Any]:
        with (folder / f"{stem}.pdparams").open("rb") as file:
            stored = ArrayUnpickler(file).load()
        return {name: it for name, it in stored.items() if isinstance(it, np.ndarray)}

    def to_safetensors(self, tensors: dict[str, Any], path: Path | None) -> None:
        if path is not None:
            arrays = {name: np.array(it, order="C") for name, it in tensors.items()}
            write_safetensors(save_file, arrays, path)

    def from_safetensors(self, path: Path) -> dict[str, Any]:
        return dict(load_file(path))
