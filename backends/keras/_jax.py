"""Keras on JAX, where a step is a function from the variables' values to new ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend.core import get_opaque_trace_state
from numpy.typing import NDArray

from hookcore import UnsupportedError
from hookcore._data.batches import map_batch
from hookcore._data.outputs import host_scalar
from hookcore.backends.keras import _private
from hookcore.backends.keras._backend import (
    Backend,
    Logs,
    Outputs,
    Replacement,
    Update,
    WithVariables,
    allowing_no_gradient,
    listeners,
    outputs_from,
    replaced,
    scaled_rates,
    unusual_step,
)
from hookcore.engine import Profiler, Tensors

State = tuple[list[Any], ...]


@partial(jax.jit, donate_argnums=0)
def _blend(averages: list[Any], weights: list[Any], rest: Any) -> list[Any]:
    pairs = zip(averages, weights, strict=True)
    return [it + rest * (weight.astype(it.dtype) - it) for it, weight in pairs]


class _Arrays(Tensors):
    """Those of hookcore's own JAX backend would need flax and optax, which Keras does not."""

    def __init__(self, model: Any) -> None:
        self.device, self._model = jax.devices()[0], model
        self._only_arrays = {type(jax.device_put(0))}

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def to_device(self, batch: Any) -> Any:
        if type(batch) is tuple and set(map(type, batch)) == self._only_arrays:
            return batch
        return map_batch(_on_device, batch)

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        return np.array(tensor, np.float32 if tensor.dtype.kind == "V" else None)

    def clone(self, tensor: Any) -> Any:
        return jnp.copy(tensor)

    def keep_scalar(self, value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return host_scalar(value)
        return value if not value.ndim else value.reshape(()) if value.size == 1 else None

    def read(self, rows: Sequence[Any]) -> list[list[float]]:
        if self.device.platform != "cpu":
            rows = jax.device_get(list(rows))  # starts all transfers before it waits for one
        return [[float(np.asarray(it)) for it in row] for row in rows]

    def synchronize(self) -> None:
        jax.block_until_ready([it.value for it in self._model.variables])

    def peak_memory(self) -> int | None:
        peak: int | None = (self.device.memory_stats() or {}).get("peak_bytes_in_use")
        return peak

    def accelerator_use(self) -> dict[str, float]:
        used = (self.device.memory_stats() or {}).get("bytes_in_use")
        return {} if used is None else {"memory_bytes": used}

    def place(self, stored: Any, placement: Any) -> Any:
        return jnp.array(stored)


class JaxTensors(WithVariables, _Arrays):
    pass


def _on_device(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufcV"
    return jax.device_put(leaf) if is_numeric else leaf


class _Profiler:
    def __init__(self, folder: Path, tensors: Tensors) -> None:
        self._folder, self._tensors = folder, tensors

    def start(self) -> None:
        self._tensors.synchronize()
        jax.profiler.start_trace(self._folder)

    def step(self) -> None:
        return None

    def stop(self) -> None:
        try:
            self._tensors.synchronize()  # or the last steps would be missing
        finally:
            jax.profiler.stop_trace()


class JaxBackend(Backend):
    """Keras' loops take the values out of the variables for a whole epoch. Here each step puts
    its results back, which moves references and copies nothing."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.tensors = JaxTensors(model)
        self._functions: dict[tuple[Any, ...], Any] = {}
        self._made_for: dict[str, Any] = {}

    def begin_call(self, optimizers: Sequence[Any]) -> None:
        model = self.model
        if keras.config.is_nnx_enabled():
            raise UnsupportedError("HookCallback does not run with Keras' NNX mode. Turn it off.")
        for name in ("make_train_function", "make_test_function", "make_predict_function"):
            if not getattr(type(model), name).__module__.startswith("keras."):
                raise UnsupportedError(
                    f"On JAX, HookCallback compiles the model's steps itself, and would pass over "
                    f"{type(model).__name__}.{name}. Override train_step, test_step or "
                    "predict_step instead."
                )
        of_optimizer = getattr(getattr(model, "optimizer", None), "variables", [])
        of_model = model.trainable_variables, model.non_trainable_variables
        self._variables = {
            "train": (*of_model, of_optimizer, model.metrics_variables),
            "test": (*of_model, model.metrics_variables),
            "predict": of_model,
        }

    def _state(self, kind: str) -> State:
        return tuple(map(_private.values_of, self._variables[kind]))

    def _put(self, kind: str, state: State) -> None:
        for variables, values in zip(self._variables[kind], state, strict=True):
            if values:  # a step may return none of a kind, as in Keras' own loop
                _private.set_values(variables, values)

    def _function(self, kind: str, step: Callable[..., Any], *options: Any, donates: bool) -> Any:
        """`step` with its first arguments, compiled as Keras would, until Keras compiles anew."""
        model, key = self.model, (kind, step, *options)
        if self._made_for.get(kind) is not (of_keras := getattr(model, f"{kind}_function")):
            self._functions = {k: it for k, it in self._functions.items() if k[0] != kind}
            self._made_for[kind] = of_keras
        if (function := self._functions.get(key)) is None:
            function = partial(step, *options)
            if model.jit_compile and not model.run_eagerly:
                function = jax.jit(function, donate_argnums=(0,) if donates else ())
            self._functions[key] = function
        return function

    # Steps

    def train(self, batch: Any, update: Update) -> tuple[Logs, Outputs]:
        review, factor, before = update.review, update.factor(), self._state("train")
        options = update.frozen, update.scheduled, update.wants_predictions, review is not None
        step = self._function("train", self._train_step, *options, donates=review is None)
        logs, state, outputs, gradients = step(before, batch, factor)
        if review is not None:
            state = self._reviewed(before, state, gradients, outputs, update, factor)
        self._put("train", state)
        return logs, outputs

    def _reviewed(
        self,
        before: State,
        after: State,
        gradients: list[Any],
        outputs: Outputs,
        update: Update,
        factor: float | None,
    ) -> State:
        """The whole step has been made, since an update that is compiled apart may round
        otherwise than Keras'. It stands unless a hook changes what it was made from."""
        assert update.review is not None
        _private.set_values(self._variables["train"][1], after[1])
        wanted = update.review(gradients, self._variables["train"][0], outputs)
        weights, others, of_optimizer, _ = self._state("train")
        now, then = chain(weights, of_optimizer), chain(before[0], before[2])
        if wanted is gradients and update.factor() == factor and all(map(operator.is_, now, then)):
            weights, of_optimizer = after[0], after[2]
        elif wanted is not None:
            apply = self._function("train", self._apply, update.scheduled, donates=False)
            weights, of_optimizer = apply(of_optimizer, wanted, weights, update.factor())
        return weights, others, of_optimizer, after[3]

    def test(self, batch: Any) -> tuple[Logs, Outputs]:
        step = self._function("test", self._test_step, donates=True)
        logs, state, outputs = step(self._state("test"), batch)
        self._put("test", state)
        return logs, outputs

    def predict(self, batch: Any) -> Any:
        step = self._function("predict", self._predict_step, donates=True)
        outputs, state = step(self._state("predict"), batch)
        self._put("predict", state)
        return outputs

    # What is compiled

    def _listeners(self, noted: dict[str, Any]) -> list[Replacement]:
        level = get_opaque_trace_state()

        def note(name: str, value: Any) -> None:
            if get_opaque_trace_state() == level:  # nothing can be taken out of a gradient's trace
                noted[name] = value

        return listeners(self.model, note)

    def _train_step(
        self,
        frozen: frozenset[int],
        scheduled: Sequence[Any],
        wants_predictions: bool,
        wants_gradients: bool,
        state: State,
        batch: Any,
        factor: Any,
    ) -> tuple[Logs, State, Outputs, list[Any] | None]:
        noted: dict[str, Any] = {}
        optimizer, replacements = self.model.optimizer, self._listeners(noted)

        def apply(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            given, own = [*trainable_variables, *optimizer_variables], state[0] + state[2]
            if "gradients" in noted or list(map(id, given)) != list(map(id, own)):
                raise unusual_step("stateless_apply")
            pairs = zip(grads, self._variables["train"][0], strict=True)
            grads = noted["gradients"] = [None if id(of) in frozen else it for it, of in pairs]
            if all(it is None for it in grads):
                return trainable_variables, optimizer_variables
            with allowing_no_gradient(grads, is_meant=bool(frozen)):
                return of_optimizer(optimizer_variables, grads, trainable_variables)

        if wants_gradients or frozen:
            of_optimizer = optimizer.stateless_apply
            replacements.append((optimizer, "stateless_apply", apply))
        with replaced(replacements + scaled_rates(scheduled, factor)):
            logs, new = self.model.train_step(state, batch)
        if (wants_gradients or frozen) and "gradients" not in noted:
            raise unusual_step("stateless_apply")
        outputs = outputs_from(noted, with_predictions=wants_predictions)
        return logs, new, outputs, noted["gradients"] if wants_gradients else None

    def _apply(
        self, scheduled: Sequence[Any], of_optimizer: Any, grads: Any, weights: Any, factor: Any
    ) -> Any:
        if all(it is None for it in grads):
            return weights, of_optimizer
        with replaced(scaled_rates(scheduled, factor)), allowing_no_gradient(grads, is_meant=True):
            return self.model.optimizer.stateless_apply(of_optimizer, grads, weights)

    def _test_step(self, state: State, batch: Any) -> tuple[Logs, State, Outputs]:
        noted: dict[str, Any] = {}
        with replaced(self._listeners(noted)):
            logs, state = self.model.test_step(state, batch)
        return logs, state, outputs_from(noted, with_predictions=True)

    def _predict_step(self, state: State, batch: Any) -> tuple[Any, State]:
        outputs, others = self.model.predict_step(state, batch)
        return outputs, (state[0], others)

    # Tensors

    def blend(self, averages: list[Any], weights: list[Any], decay: float) -> list[Any]:
        blended: list[Any] = _blend(averages, weights, 1 - decay)
        return blended

    def to_host(self, tensor: Any) -> Any:
        return np.asarray(tensor)

    def from_host(self, array: Any) -> Any:
        return array

    def profiler(self, folder: Path) -> Profiler:
        return _Profiler(folder, self.tensors)
