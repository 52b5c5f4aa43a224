"""A Keras model's variables by name, and their moving average."""

from __future__ import annotations

import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras

from hookcore import UnsupportedError
from hookcore.backends.keras import _private
from hookcore.backends.keras._backend import Backend
from hookcore.engine import Average, Weights


class _ModuleBuffer:
    """A buffer of a PyTorch module within the model, for which Keras has no variable."""

    trainable = False

    def __init__(self, module: Any, name: str) -> None:
        self._module, self._name = module, name

    @property
    def value(self) -> Any:
        return self._module.get_buffer(self._name)

    def assign(self, value: Any) -> None:
        self.value.copy_(keras.ops.convert_to_tensor(value))


def _renumbered(things: list[Any]) -> dict[int, str]:
    """By id. Keras numbers unnamed layers through the whole process, as dense_7, so a model that
    is built again would not fit its checkpoint. Here they count from the model's own first."""
    names: dict[int, str] = {}
    numbered = defaultdict(list)
    for thing in things:
        stem, number = re.fullmatch(r"(.*?)(?:_(\d+))?", thing.name, re.DOTALL).groups()  # type: ignore[union-attr]
        if stem.replace("_", "") == type(thing).__name__.lower().replace("_", ""):
            numbered[stem].append((int(number or 0), len(names), id(thing)))
        names[id(thing)] = thing.name
    for stem, found in numbered.items():
        names |= {it: f"{stem}_{at}" if at else stem for at, (*_, it) in enumerate(sorted(found))}
    return names


def _free(name: str, *taken: Mapping[str, Any]) -> str:
    found, count = name, 0
    while any(found in it for it in taken):
        found = f"{name}_{(count := count + 1)}"
    return found


def _layers_of(model: Any) -> dict[str, Any]:
    """By their paths below the model, whose own is empty. A shared one has its first."""
    paths: dict[int, list[Any]] = {}

    def visit(path: list[Any]) -> None:
        if id(path[-1]) not in paths:
            paths[id(path[-1])] = path
            for layer in _private.sublayers(path[-1]):
                if not isinstance(layer, keras.layers.InputLayer):
                    visit([*path, layer])

    visit([model])
    names, layers = _renumbered([it[-1] for it in paths.values()][1:]), {}  # type: ignore[var-annotated]
    for path in paths.values():
        layers[_free(".".join(names[id(it)] for it in path[1:]), layers)] = path[-1]
    return layers


class KerasWeights(Weights):
    def __init__(self, model: Any, backend: Backend) -> None:
        self._model, self._backend = model, backend
        self._averages: weakref.WeakSet[KerasAverage] = weakref.WeakSet()
        self.frozen: frozenset[int] = frozenset()
        """The ids of the variables that hooks have frozen. Keras' own flags stay as they are,
        since the optimizer and the compiled step have been built for them."""
        self.refresh()

    def refresh(self) -> None:
        """The model may have been built or changed since the last call."""
        self.variables: dict[str, Any] = {}
        self._parameters: set[str] = set()
        self._seeds: dict[str, Any] = {}
        self._layers, self.names = _layers_of(self._model), {}  # type: ignore[var-annotated]
        for path, layer in self._layers.items():
            parameters, others, seeds = _private.own_variables(layer)
            names = _renumbered(parameters + others)
            if isinstance(layer, keras.layers.TorchModuleWrapper):
                names |= {id(it): name for name, it in layer.module.named_parameters()}
                for name, _ in layer.module.named_buffers():
                    others.append(buffer := _ModuleBuffer(layer.module, name))
                    names[id(buffer)] = name
            for at, variable in enumerate(parameters + others):
                if id(variable) not in self.names:
                    own = names.get(id(variable.value), names[id(variable)])
                    name = _free(f"{path}.{own}".lstrip("."), self.variables)
                    self.variables[name], self.names[id(variable)] = variable, name
                    self._parameters.update([name] * (at < len(parameters) or variable.trainable))
            self._seeds |= {f"{path}.seeds {at}": it for at, it in enumerate(seeds)}

    def get_model(self) -> Any:
        return self._model

    def tensors(self) -> dict[str, Any]:
        return {name: it.value for name, it in self.variables.items()}

    def parameter_names(self) -> set[str]:
        return set(self._parameters)

    def load(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.assign(self.variables[name], value)

    def assign(self, variable: Any, value: Any) -> None:
        """JAX would take the caller's own array, and the next step would use that up."""
        backend = self._backend
        if not backend.tensors.is_tensor(value):
            value = backend.tensors.place(backend.from_host(value), "device")
        elif keras.backend.backend() == "jax":
            value = backend.tensors.clone(value)
        variable.assign(value)

    def layers(self) -> Mapping[str, Any]:
        return self._layers

    def average(self, *, include_buffers: bool) -> Average:
        self._averages.add(average := KerasAverage(self, self._backend, include_buffers))
        return average

    def training(self) -> AbstractContextManager[None]:
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[Any]:
        return self._backend.evaluating()

    @contextmanager
    def keeping(self, variables: list[Any]) -> Iterator[None]:
        """Afterwards these have the values that they had."""
        before = [self._backend.tensors.clone(it.value) for it in variables]
        try:
            yield
        finally:
            for variable, value in zip(variables, before, strict=True):
                variable.assign(value)

    def seeds(self) -> list[Any]:
        """The variables from which dropout and other random layers draw."""
        return list(self._seeds.values())

    def recurrent_states(self) -> dict[str, Any]:
        """What stateful RNNs carry from batch to batch. Keras does not list these variables."""
        return {
            f"{path}.state {at}": it
            for path, layer in self._layers.items()
            if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.built
            for at, it in enumerate(keras.tree.flatten(layer.states))
        }

    def extra_state(self) -> dict[str, Any]:
        return {name: it.value for name, it in (self._seeds | self.recurrent_states()).items()}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        variables = self._seeds | self.recurrent_states()
        for name in state.keys() & variables.keys():
            self.assign(variables[name], state[name])

    def trainable(self) -> dict[str, bool]:
        return {
            name: bool(it.trainable) and id(it) not in self.frozen
            for name, it in self.variables.items()
            if name in self._parameters
        }

    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        frozen = set(self.frozen)
        for name in flags.keys() & self._parameters:
            variable = self.variables[name]
            if flags[name] and not variable.trainable:
                raise UnsupportedError(
                    f"Keras has built its optimizer without {name}, which was not trainable then, "
                    "so it cannot be thawed. Leave it trainable, and freeze it from a hook."
                )
            is_frozen = variable.trainable and not flags[name]
            frozen.add(id(variable)) if is_frozen else frozen.discard(id(variable))
        self.frozen = frozenset(frozen)
        for average in self._averages:
            average.catch_up()


class KerasAverage(Average):
    """A frozen parameter is its own average, until it is thawed."""

    def __init__(self, weights: KerasWeights, backend: Backend, include_buffers: bool) -> None:
        self._weights, self._backend, self._include_buffers = weights, backend, include_buffers
        self._blended: dict[str, Any] = {}
        self._copied: dict[str, Any] = {}
        self.catch_up()

    def catch_up(self) -> None:
        trainable = self._weights.trainable()
        for name, tensor in self._weights.tensors().items():
            if trainable.get(name, True) and name not in self._blended.keys() | self._copied.keys():
                self._start(name, tensor, is_parameter=name in trainable)

    def _start(self, name: str, value: Any, *, is_parameter: bool) -> None:
        copy = self._backend.tensors.clone(keras.ops.convert_to_tensor(value))
        kind = keras.backend.standardize_dtype(copy.dtype)
        # A mask of infinities is copied too: blending would make it NaN.
        if "float" in kind and (
            is_parameter or (self._include_buffers and keras.ops.all(keras.ops.isfinite(copy)))
        ):
            self._blended[name] = copy if kind == "float64" else keras.ops.cast(copy, "float32")
        else:
            self._copied[name] = copy

    def update(self, decay: float) -> None:
        variables, backend = self._weights.variables, self._backend
        weights = [variables[it].value for it in self._blended]
        blended = backend.blend(list(self._blended.values()), weights, decay)
        self._blended = dict(zip(self._blended, blended, strict=True))
        self._copied = {it: backend.tensors.clone(variables[it].value) for it in self._copied}

    def tensors(self) -> dict[str, Any]:
        return self._weights.tensors() | self.own_tensors()

    def own_tensors(self) -> dict[str, Any]:
        return self._blended | self._copied

    def load(self, values: Mapping[str, Any]) -> None:
        self._blended, self._copied = {}, {}
        parameters = self._weights.parameter_names()
        for name, value in values.items():
            self._start(name, value, is_parameter=name in parameters)
        self.catch_up()
