"""Calling the user's functions inside `jit`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hookcore.backends.jax._random import JaxRandom
from hookcore.backends.jax._structure import Structure, is_float, is_key
from hookcore.backends.jax._tensors import JaxTensors, traceable
from hookcore.backends.jax._weights import JaxWeights
from hookcore.engine import Row, leading_size, make_row, named_outputs

_HALF = {"bf16": jnp.bfloat16, "fp16": jnp.float16}


class UserFunction:
    """A function of a model and a batch, at a precision, with a key if it asks for one."""

    def __init__(self, fn: Callable[..., Any], precision: str) -> None:
        self._fn, self._dtype = fn, _HALF.get(precision)
        try:
            self.takes_key = "key" in inspect.signature(fn).parameters
        except (TypeError, ValueError):
            self.takes_key = False

    def __call__(
        self, structure: Structure, leaves: list[Any], batch: Any, key: Any
    ) -> tuple[Any, Any]:
        """Return the result, and the model as the call has left it."""
        if self._dtype is not None:
            parameters = set(structure.parameters)
            leaves = [self._cast(it) if at in parameters else it for at, it in enumerate(leaves)]
            batch = jax.tree.map(self._cast, batch)
        model = structure.merge(leaves)
        return self._fn(model, batch, **({"key": key} if self.takes_key else {})), model

    def _cast(self, leaf: Any) -> Any:
        return leaf.astype(self._dtype) if is_float(leaf) and not jnp.iscomplexobj(leaf) else leaf


def summarise(
    result: Any, samples: int, tensors: JaxTensors, *, training: bool
) -> tuple[dict[str, Any], tuple[str, ...], Any]:
    """A traced result's outputs, its scalars' names, and its weight and scalars as one vector."""
    outputs = traceable(named_outputs(result, tensors, training=training))
    (names, _), numbers = make_row(outputs, samples, tensors)
    return outputs, names, jnp.stack([jnp.asarray(it, jnp.float32) for it in numbers])


class Forward:
    """Evaluation and prediction, which leave the model's state as it is."""

    def __init__(
        self, fn: Any, weights: JaxWeights, tensors: JaxTensors, random: JaxRandom, precision: str
    ) -> None:
        self._fn = UserFunction(fn, precision)
        self._weights, self._tensors, self._random = weights, tensors, random
        self._evaluate = jax.jit(self._traced_evaluate, static_argnums=(0, 1))
        self._predict = jax.jit(self._traced_predict, static_argnums=0)

    def evaluate(self, batch: Any, index: int) -> tuple[dict[str, Any], Row]:
        arguments = self._arguments(batch, index)
        outputs, rows = self._evaluate(self._weights.structure, leading_size(batch), *arguments)
        [row] = rows.items()
        return outputs, row

    def predict(self, batch: Any, index: int) -> Any:
        arguments = self._arguments(batch, index)
        return self._predict(self._weights.structure, *arguments)

    def _arguments(self, batch: Any, index: int) -> tuple[Any, ...]:
        seeds = np.array([self._random.get(), index], np.uint32)
        return self._weights.for_forward_pass(), traceable(batch), seeds

    def _traced_evaluate(self, structure: Structure, samples: int, *arguments: Any) -> Any:
        result = self._traced_predict(structure, *arguments)
        outputs, names, numbers = summarise(result, samples, self._tensors, training=False)
        return outputs, {(names, samples): numbers}

    def _traced_predict(
        self, structure: Structure, leaves: list[Any], batch: Any, seeds: Any
    ) -> Any:
        # The model's own streams are not carried between batches, so each batch reseeds them.
        leaves = list(leaves)
        for at in structure.random:
            if is_key(leaves[at]):
                key = _key(seeds, at + 1, jax.random.key_impl(leaves[at]))
                leaves[at] = jax.random.split(key, leaves[at].shape)
            else:
                leaves[at] = jnp.zeros_like(leaves[at])
        return self._fn(structure, leaves, batch, _key(seeds, 0, None))[0]


def _key(seeds: Any, stream: int, impl: Any) -> Any:
    key = jax.random.key(seeds[0], impl=impl)
    return jax.random.fold_in(jax.random.fold_in(key, seeds[1]), stream + 2**31)
