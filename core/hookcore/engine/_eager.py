"""What PyTorch and Paddle share: models that own their tensors, and run op by op."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from hookcore._contracts.protocols import Average, Engine, Row, Tensors, Weights
from hookcore._data.batches import leading_size, map_batch
from hookcore.engine._outputs import host_scalar, make_row, named_outputs


class EagerTensors(Tensors):
    """Tensors of a framework whose operations run one at a time."""

    framework: Any
    """The framework's module, for the few functions that both spell alike."""
    is_on_host: bool
    _keeps_float64: bool

    @abstractmethod
    def stack(self, scalars: Sequence[Any]) -> Any:
        """A float32 vector on the device, from tensors and Python numbers."""

    @abstractmethod
    def is_float(self, tensor: Any) -> bool: ...

    @abstractmethod
    def copy_into(self, target: Any, value: Any) -> None:
        """Overwrite `target` with a tensor or an array, keeping its type and place."""

    @abstractmethod
    def join(self, scalars: list[Any]) -> Any:
        """A vector of these tensors on the device, without rounding them."""

    def read(self, rows: Sequence[Any]) -> list[list[float]]:
        if not self.is_on_host:
            return self.read_in_bulk(rows)
        kind = self.framework.Tensor
        if set(map(type, rows)) == {tuple}:  # each a size and a loss, the usual case
            return [[float(size), loss.item()] for size, loss in rows]
        return [
            row.tolist()
            if isinstance(row, kind)
            else [float(it.item() if isinstance(it, kind) else it) for it in row]
            for row in rows
        ]

    def read_in_bulk(self, rows: Sequence[Any]) -> list[list[float]]:
        """`read` with one transfer, however many numbers there are."""
        listed = [list(row) for row in rows]
        on_device = [it for row in listed for it in row if self.is_tensor(it)]
        values = iter(self.join(on_device).tolist() if on_device else ())
        return [[float(next(values) if self.is_tensor(it) else it) for it in row] for row in listed]

    def narrowed(self, array: Any) -> Any:
        """NumPy's default float would not multiply with float32 weights."""
        narrows = array.dtype == "float64" and not self._keeps_float64
        return array.astype("float32") if narrows else array

    def clone(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def has_own_memory(self, scalar: Any, parameters: Iterable[Any]) -> bool:
        """Whether `scalar` is certainly on the host, and no part of any of `parameters`."""
        address = scalar.data_ptr()
        return self.is_on_host and not any(
            0 <= address - it.data_ptr() < math.prod(it.shape) * it.element_size()
            for it in parameters
        )

    def detach(self, value: Any) -> Any:
        return map_batch(lambda leaf: leaf.detach() if self.is_tensor(leaf) else leaf, value)

    def keep_scalar(self, value: Any) -> Any:
        if not self.is_tensor(value):
            return host_scalar(value)
        # Copied, because it may be a view of a parameter that the update will change.
        if not value.ndim:
            return self.clone(value)
        return self.clone(value).reshape(()) if math.prod(value.shape) == 1 else None


class EagerAverage(Average):
    def __init__(self, weights: EagerWeights, tensors: EagerTensors, include_buffers: bool) -> None:
        self._tensors = tensors
        self._live = weights.tensors()
        blended = self._live.keys() if include_buffers else weights.parameter_names()
        self._blended = [it for it in self._live if it in blended and self._is_float(it)]
        self._copied = self._live.keys() - self._blended
        self._average = {name: tensors.clone(value) for name, value in self._live.items()}
        self._average.update({it: self.to_float32(self._average[it]) for it in self._blended})
        self.widens = any(self._average[it].dtype != self._live[it].dtype for it in self._blended)
        self._weights = weights
        self._has_buffers = bool(self._live.keys() - weights.parameter_names())
        self._averages = [self._average[name] for name in self._blended]
        self._parameters = weights.parameters()

    def _is_float(self, name: str) -> bool:
        return self._tensors.is_float(self._live[name])

    @abstractmethod
    def to_float32(self, tensor: Any) -> Any: ...

    @abstractmethod
    def blend(self, averages: list[Any], weights: list[Any], decay: float) -> None: ...

    def update(self, decay: float) -> None:
        live = self._live
        if self._has_buffers:  # a forward pass may have replaced one
            live = self._weights.tensors()
        # The parameter objects themselves, since a hook may give one new memory.
        parameters = self._parameters
        self.blend(self._averages, [parameters.get(it, live[it]) for it in self._blended], decay)
        for name in self._copied:
            self._tensors.copy_into(self._average[name], live[name])

    def tensors(self) -> dict[str, Any]:
        return dict(self._average)

    def load(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._tensors.copy_into(self._average[name], value)


class EagerWeights(Weights):
    def __init__(self, model: Any, tensors: EagerTensors) -> None:
        self.model, self._tensors = model, tensors

    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """The parameter objects themselves, each under one name."""

    @abstractmethod
    def buffers(self) -> list[Any]:
        """The tensors that a forward pass may change, such as running statistics."""

    @abstractmethod
    def modules(self) -> Iterable[Any]: ...

    @abstractmethod
    def without_gradients(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def agree_on_buffers(self) -> None:
        """Give every rank rank 0's saved buffers, so that one checkpoint describes them all."""

    def get_model(self) -> Any:
        return self.model

    @contextmanager
    def training(self) -> Iterator[None]:
        # A model that is training may have frozen parts in evaluation mode, which stay so.
        if not self.model.training:
            self.model.train()
        yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.modules()]
        try:
            self.model.eval()
            with self.without_gradients():
                yield
        finally:
            if any(training for _, training in modes):
                self.model.train()  # for layers that do more than set a flag
            for module, training in modes:
                module.training = training

    def copy_buffers(self) -> list[Any]:
        return [self._tensors.clone(buffer) for buffer in self.buffers()]

    def restore_buffers(self, copies: list[Any]) -> None:
        buffers = self.buffers()
        if len(buffers) == len(copies):
            for buffer, before in zip(buffers, copies, strict=True):
                if buffer.shape == before.shape:  # otherwise it is a cache that has grown
                    self._tensors.copy_into(buffer, before)

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        copies = self.copy_buffers()
        try:
            yield
        finally:
            self.restore_buffers(copies)


class EagerEngine(Engine):
    tensors: EagerTensors
    weights: EagerWeights

    @abstractmethod
    def at_precision(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of a model and a batch in the framework's autocast."""

    def evaluator(self, fn: Any) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        call, model, tensors = self.at_precision(fn), self.weights.model, self.tensors

        def evaluate(batch: Any, index: int) -> tuple[dict[str, Any], Row]:
            outputs = named_outputs(call(model, batch), tensors, training=False)
            return outputs, make_row(outputs, leading_size(batch), tensors)

        return evaluate

    def predictor(self, fn: Any) -> Callable[[Any, int], Any]:
        call, model = self.at_precision(fn), self.weights.model
        return lambda batch, index: call(model, batch)
