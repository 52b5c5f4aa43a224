"""What PyTorch and Paddle share: models that own their tensors, and run op by op."""

from __future__ import annotations

import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain
from typing import Any

from hookcore._contracts.arguments import Values, declared_arguments
from hookcore._contracts.digests import (
    DIGEST_PIECE,
    DIGEST_PRIME,
    hasher,
    host_digest,
    place_factors,
)
from hookcore._contracts.errors import ConfigError, UnsupportedError
from hookcore._contracts.options import EngineOptions
from hookcore._contracts.protocols import Engine, Row, Step, Tensors, Weights
from hookcore._data.batches import map_batch
from hookcore._data.outputs import host_scalar, make_row, named_outputs
from hookcore._data.sizes import leading_size
from hookcore._eager.modes import kept_modes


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

    def concat(self, tensors: Sequence[Any]) -> Any:
        return self.framework.concat(list(tensors))

    def weighted_mean(self, values: Sequence[Any], weights: Sequence[Any]) -> Any:
        xp, numbers, shares = self.framework, self.stack(values), self.stack(weights)
        return xp.where(shares > 0, numbers * shares, xp.zeros_like(numbers)).sum() / shares.sum()

    def read(self, rows: Sequence[Any]) -> list[list[float]]:
        if not self.is_on_host:
            return self.read_in_bulk(rows)
        kind = self.framework.Tensor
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

    def norms(self, tensors: Sequence[Any]) -> list[float]:
        with self.framework.no_grad():
            return self.read([list(map(self.norm_of, tensors))])[0]

    def norm_of(self, tensor: Any) -> Any:
        """The L2 norm, on the device and in float32 at least."""
        return self.stack([self.framework.linalg.vector_norm(tensor)])[0]

    def digests(self, values: Sequence[Any]) -> Any:
        return list(map(self._digest, values))

    def _digest(self, value: Any) -> Any:
        if not self.is_tensor(value):
            return host_digest(value)
        memory = self.memory_of(value)
        return self.device_digest(value) if memory is None else hasher()(memory)

    @property
    def digest_method(self) -> str:
        on_device = f"sums by place in {self.framework.__name__}"
        return super().digest_method if self.is_on_host else on_device

    def memory_of(self, tensor: Any) -> Any:
        """A contiguous array with its bits, if it is on the host; shared where that can be."""
        return self.to_numpy(tensor).copy()

    def words_of(self, tensor: Any) -> Any:
        """Its bits as a vector of integers, on its device."""
        raise NotImplementedError

    @cached_property
    def _place_factors(self) -> Any:
        return self.to_device(place_factors())

    def device_digest(self, tensor: Any) -> Any:
        words, total = self.words_of(tensor), None
        factors = self._place_factors
        if not (count := words.shape[0]):
            return factors[0] * 0
        for start in range(0, count, DIGEST_PIECE):
            piece = words[start : start + DIGEST_PIECE].to(self.device).to(factors.dtype)
            own = (piece * factors[: piece.shape[0]]).sum() % DIGEST_PRIME
            total = own if total is None else (total * 48271 + own) % DIGEST_PRIME
        return total

    def read_digests(self, digests: Sequence[Any]) -> list[list[int]]:
        if set(map(type, chain.from_iterable(digests))) <= {int}:
            return list(digests)
        # The device's are folded, since the low half alone is to tell one tensor's digests apart.
        on_device = [it for own in digests for it in own if type(it) is not int]
        numbers = (it ^ it >> 16 for it in self.framework.stack(on_device).tolist())
        return [[it if type(it) is int else next(numbers) for it in own] for own in digests]

    def own_part(self, tensor: Any) -> Any:
        """What this rank has of a sharded tensor."""
        return tensor

    def narrowed(self, array: Any) -> Any:
        """In a type that a framework takes. NumPy's default float would not multiply with
        float32 weights."""
        if not array.dtype.isnative:  # as from a FITS or IDX file
            array = array.astype(array.dtype.newbyteorder("="))
        if array.dtype.char == "g":
            array = array.astype("float64")
        narrows = array.dtype == "float64" and not self._keeps_float64
        return array.astype("float32") if narrows else array

    def clone(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def for_later(self, scalar: Any) -> Any:
        """Its value for `read`, even if it is a view of a weight or a captured graph's output."""
        return scalar.item() if self.is_on_host else self.clone(scalar)

    def detach(self, value: Any) -> Any:
        return map_batch(lambda leaf: leaf.detach() if self.is_tensor(leaf) else leaf, value)

    def keep_scalar(self, value: Any) -> Any:
        if not self.is_tensor(value):
            return host_scalar(value)
        # Copied, because it may be a view of a parameter that the update will change.
        if not value.ndim:
            return self.clone(value)
        return self.clone(value).reshape(()) if math.prod(value.shape) == 1 else None


class EagerWeights(Weights):
    def __init__(self, model: Any, tensors: EagerTensors) -> None:
        self.model, self._tensors = model, tensors
        self.is_watched = False
        """Whether `before_moving` must be called."""
        self._moved: dict[int, Any] = {}
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []

    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """The parameter objects themselves, each under one name."""

    @abstractmethod
    def buffers(self) -> dict[str, Any]:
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

    # What is trained

    def named_parameters(self) -> dict[str, Any]:
        """The parameter objects under each name that they have in `tensors`."""
        return self.parameters()

    def is_trainable(self, parameter: Any) -> bool:
        return bool(parameter.requires_grad)

    def freeze(self, parameter: Any, is_frozen: bool) -> None:
        """Freezing drops the gradient too, so that no optimizer moves the parameter."""
        parameter.requires_grad = not is_frozen
        if is_frozen:
            parameter.grad = None

    def aliases(self) -> dict[str, str]:
        first: dict[int, str] = {}
        names = {
            name: first.setdefault(id(it), name) for name, it in self.named_parameters().items()
        }
        return {name: own for name, own in names.items() if name != own}

    def trainable(self) -> dict[str, bool]:
        return {name: self.is_trainable(it) for name, it in self.named_parameters().items()}

    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        parameters = self.named_parameters()
        for name in flags.keys() & parameters.keys():
            if flags[name] != self.is_trainable(parameters[name]):
                self.freeze(parameters[name], not flags[name])

    def watch_updates(self) -> None:
        self.is_watched = True

    def before_first_moves(self, method: Callable[[], None]) -> None:
        """Call `method`, while its object lives, before a parameter's first update."""
        self.is_watched, self._moved = True, {}
        self._listeners = [it for it in self._listeners if it()] + [weakref.WeakMethod(method)]

    def before_moving(self, parameters: Iterable[Any]) -> None:
        moved = self._moved
        if new := [it for it in parameters if id(it) not in moved and self.is_trainable(it)]:
            moved.update((id(it), it) for it in new)
            for method in filter(None, (it() for it in self._listeners)):
                method()

    def before_own_update(self) -> None:
        if self.is_watched:
            self.before_moving(self.parameters().values())

    def updated(self) -> set[str]:
        named = self.named_parameters().items()
        return {name for name, it in named if id(it) in self._moved or self.is_trainable(it)}

    def digester(self, tensors: Tensors) -> tuple[list[str], Callable[[], Any]]:
        aliases, own = self.aliases(), self._tensors
        parameters = {k: it for k, it in self.named_parameters().items() if k not in aliases}
        return list(parameters), partial(own.digests, list(parameters.values()))

    # Modes

    def named_modules(self) -> dict[str, Any]:
        return {str(at): it for at, it in enumerate(self.modules())}

    def layers(self) -> Mapping[str, Any]:
        return self.named_modules()

    def switch(self, module: Any, training: bool) -> None:
        """Change the mode of a layer and all in it, in the layer's own way if it has one."""
        module.train() if training else module.eval()

    def has_own_modes(self) -> bool:
        """Whether a layer may do more at a change of mode than set a flag."""
        return True

    def modes(self) -> dict[str, bool]:
        return {name: bool(it.training) for name, it in self.named_modules().items()}

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        named = self.named_modules().items()
        self._restore_modes([(it, modes.get(name, it.training)) for name, it in named])

    def _restore_modes(self, modes: list[tuple[Any, bool]]) -> None:
        for module, training in modes:  # parents come first
            if module.training != training:
                self.switch(module, training)
                module.training = training

    @contextmanager
    def training(self) -> Iterator[None]:
        root = next(iter(self.named_modules().values()))  # without a parallel or compiled wrapper
        kept = kept_modes(root, self.is_trainable, self.has_own_modes())
        self.switch(self.model, True)
        self._restore_modes(kept)
        yield

    @contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        modes = [(module, module.training) for module in self.modules()]
        try:
            self.switch(self.model, training)
            yield
        finally:
            self._restore_modes(modes)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with self._in_mode(False), self.without_gradients():
            yield

    def as_in_training(self) -> AbstractContextManager[None]:
        is_needed = not self.model.training and self.has_own_modes()
        return self._in_mode(True) if is_needed else super().as_in_training()

    # Buffers

    def averaging_statistics(self) -> AbstractContextManager[None]:
        """Inside, normalisation layers in training mode keep plain means over their calls."""
        raise NotImplementedError

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """The modes of training, without gradients."""
        with nullcontext() if self.model.training else self._in_mode(True):
            modes = self.modes()
            with self.evaluating():
                self.switch(self.model, True)
                self.set_modes(modes)
                with self.averaging_statistics():
                    yield

    def derived_buffers(self) -> set[str]:
        """Those that are computed from weights, or choose among them, and have no useful mean.

        Spectral normalisation and pruning keep theirs beside `NAME_orig`.
        """
        stems = [it.removesuffix("orig") for it in self.named_parameters() if it.endswith("_orig")]
        return {stem + end for stem in stems for end in ("u", "v", "mask")}

    def copy_buffers(self) -> dict[str, Any]:
        return {name: self._tensors.clone(it) for name, it in self.buffers().items()}

    def restore_buffers(self, copies: Mapping[str, Any]) -> None:
        for name, buffer in self.buffers().items():
            # One that is new or of another shape is a cache that has grown.
            if name in copies and buffer.shape == copies[name].shape:
                self._tensors.copy_into(buffer, copies[name])

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        copies = self.copy_buffers()
        try:
            yield
        finally:
            self.restore_buffers(copies)

    @contextmanager
    def keeping_all_buffers(self) -> Iterator[None]:
        """`keeping_buffers`, also for saved ones that grow, such as a memory bank."""
        saved = self.tensors().keys() & self.buffers().keys()
        copies = self.copy_buffers()
        try:
            yield
        finally:
            for name, buffer in self.buffers().items():
                if name in saved and buffer.shape != copies[name].shape:
                    self.replace_buffer(name, copies[name])
            self.restore_buffers(copies)


class EagerEngine(Engine):
    tensors: EagerTensors
    weights: EagerWeights
    options = EngineOptions()

    def take_options(self, options: EngineOptions) -> None:
        if options.state is not None:
            raise UnsupportedError(
                f"state= is for JAX. A {self.name} model keeps such state in its own buffers."
            )
        self.options = options

    @cached_property
    def _values(self) -> dict[str, Any]:
        return {} if self.options.compile else Values()

    def set_values(self, values: Mapping[str, float]) -> None:
        import numpy as np

        held = self._values
        for name in held.keys() - values.keys():
            del held[name]
        for name, value in values.items():
            # A compiler would take a Python number for a constant.
            held[name] = self.tensors.to_device(np.array(value)) if self.options.compile else value

    def with_arguments(self, fn: Any, *, train: bool, compiled: Any = None) -> Callable[..., Any]:
        """`fn`, or its `compiled` form, as a function of the model and the batch alone."""
        known = {"train": train, "values": self._values}
        names = declared_arguments(fn)
        if others := [name for name in names if name not in known]:
            raise ConfigError(
                f"The function takes {others[0]!r}, which only the JAX backend gives. Here the "
                "model keeps its own state, and uses the global RNG state."
            )
        call: Callable[..., Any] = compiled or fn
        return partial(call, **{name: known[name] for name in names}) if names else call

    @abstractmethod
    def at_precision(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function of a model and a batch in the framework's autocast."""

    def evaluator(self, fn: Any) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        call = self.at_precision(self.with_arguments(fn, train=False))
        model, tensors = self.weights.model, self.tensors

        def evaluate(batch: Any, index: int) -> tuple[dict[str, Any], Row]:
            outputs = named_outputs(call(model, batch), tensors, training=False)
            return outputs, make_row(outputs, leading_size(batch), tensors)

        return evaluate

    def predictor(self, fn: Any) -> Callable[[Any, int], Any]:
        call, model = self.at_precision(self.with_arguments(fn, train=False)), self.weights.model
        return lambda batch, index: call(model, batch)

    def statistician(self, fn: Any) -> Callable[[Iterator[Any]], dict[str, Any]]:
        call, weights = self.at_precision(self.with_arguments(fn, train=True)), self.weights

        def measure(batches: Iterator[Any]) -> dict[str, Any]:
            with weights.measuring():
                for batch in batches:
                    call(weights.model, batch)
            parameters, tensors = weights.parameter_names(), weights.tensors().items()
            return {k: self.tensors.to_numpy(it) for k, it in tensors if k not in parameters}

        return measure

    @abstractmethod
    def count_flops(self, loss: Callable[[], Any]) -> float:
        """Of training on what `loss()` computes, by the rule of `flop_counter`."""

    def flop_counter(self, fn: Any, step: Step) -> Callable[[Any], float]:
        call, model = self.at_precision(self.with_arguments(fn, train=True)), self.weights.model

        def loss(batch: Any) -> Any:
            result = call(model, self.tensors.to_device(batch))
            return named_outputs(result, self.tensors, training=True)["loss"]

        def count(batch: Any) -> float:
            with self.weights.keeping_all_buffers():
                return self.count_flops(lambda: loss(batch))

        return count
