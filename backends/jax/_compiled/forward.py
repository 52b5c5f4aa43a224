"""Evaluation and prediction, which leave the model's state as it is."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hookcore._data.sizes import leading_size
from hookcore.backends.jax._compiled import flops
from hookcore.backends.jax._compiled.batches import mapped, traceable, unboxed
from hookcore.backends.jax._compiled.functions import Numbers, UserFunction, summarise
from hookcore.backends.jax._model.structure import Structure, is_float, is_key
from hookcore.backends.jax._random import JaxRandom
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.backends.jax._weights import JaxWeights
from hookcore.engine import Row


class Forward:
    def __init__(
        self,
        fn: UserFunction,
        weights: JaxWeights,
        tensors: JaxTensors,
        random: JaxRandom,
        values: Numbers,
    ) -> None:
        self._fn, self._values = fn, values
        self._weights, self._tensors, self._random = weights, tensors, random
        self._compiled: dict[tuple[str, bool], Any] = {}

    def evaluate(self, batch: Any, index: int) -> tuple[dict[str, Any], Row]:
        outputs, rows = self._call(self._traced_evaluate, batch, leading_size(batch), index)
        [row] = rows.items()
        return outputs, row

    def predict(self, batch: Any, index: int) -> Any:
        return self._call(self._traced_predict, batch, 0, index)

    def changes(self, batch: Any, index: int, buffers: dict[int, Any]) -> dict[int, Any]:
        """What a pass in training leaves in the buffers, by index, if they begin as `buffers`."""
        found = self._call(self._traced_changes, (batch, buffers), leading_size(batch), index)
        return {at: self._tensors.to_numpy(it) for at, it in found.items()}

    def flops(self, batch: Any, trained: Collection[str]) -> float:
        """Those of training on it. The function is only traced."""
        weights, seeds = self._weights, np.zeros(2, np.uint32)
        values = self._values.packed if "values" in self._fn.takes else None
        leaves, batch, structure = (
            weights.for_forward_pass(),
            traceable(batch, []),
            weights.structure,
        )

        flags = weights.trainable()
        moving = {at: leaves[at] for it in trained if flags[it] for at in [structure.index[it]]}

        def loss(moving: dict[int, Any], others: Any) -> Any:
            own = [moving.get(at, it) for at, it in enumerate(others[0])]
            result = self._result(structure, own, others[1], seeds, values)[0]
            outputs, _, numbers = summarise(result, 1, structure, self._tensors, training=True)
            return outputs["loss"], numbers

        return float(flops.count(loss, moving, (leaves, batch)))

    def _call(self, traced: Callable[..., Any], batch: Any, samples: int, index: int) -> Any:
        weights, where = self._weights, self._tensors.where
        leaves, is_joint = weights.for_forward_pass(), weights.forward_communicates
        if self._fn.is_stale():
            self._compiled.clear()
        if (key := (traced.__name__, is_joint)) not in self._compiled:
            self._compiled[key] = where.jit(
                partial(traced),  # a new object, or JAX would find the earlier traces
                static_argnums=(0, 1),
                out_shardings=where.everywhere if is_joint else None,
            )
        values = self._values.packed if "values" in self._fn.takes else None

        def call(samples: int, batch: Any, seeds: Any) -> Any:
            return self._compiled[key](weights.structure, samples, leaves, batch, seeds, values)

        texts: list[Any] = []
        batch, seeds = traceable(batch, texts), np.array([self._random.get(), index], np.uint32)
        if not is_joint:
            with where.context(alone=True):
                return unboxed(call(samples, batch, seeds), texts)
        # No process has all weights, so all compute each one's batch, and keep their own result.
        everyone = where.ranks.all_gather((samples, mapped(np.asarray, batch), seeds))
        results = [call(size, mapped(where.shared_leaf, it), keys) for size, it, keys in everyone]
        jax.block_until_ready(results)  # before the next message, which shares their connections
        return unboxed(mapped(where.local_copy, results[where.ranks.rank]), texts)

    def _traced_evaluate(self, structure: Structure, samples: int, *arguments: Any) -> Any:
        result = self._result(structure, *arguments)[0]
        outputs, names, numbers = summarise(
            result, samples, structure, self._tensors, training=False
        )
        return outputs, {(names, int(samples)): numbers}

    def _traced_predict(self, structure: Structure, samples: int, *arguments: Any) -> Any:
        return traceable(self._result(structure, *arguments)[0])

    def _traced_changes(
        self, structure: Structure, samples: int, leaves: list[Any], given: Any, *arguments: Any
    ) -> Any:
        batch, buffers = given
        others = {*structure.random, *structure.parameters}
        leaves = [
            it if at in others else jnp.asarray(buffers.get(at, it), _at_least_single(it))
            for at, it in enumerate(leaves)
        ]
        changes = self._result(structure, leaves, batch, *arguments)[1]
        return {
            at: jnp.asarray(it, leaves[at].dtype) for at, it in changes.items() if at not in others
        }

    def _result(
        self, structure: Structure, leaves: list[Any], batch: Any, seeds: Any, values: Any
    ) -> Any:
        # The model's own streams are not carried between batches, so each batch reseeds them.
        leaves = list(leaves)
        for at in structure.random:
            if is_key(leaves[at]):
                key = _key(seeds, at + 1, jax.random.key_impl(leaves[at]))
                leaves[at] = jax.random.split(key, leaves[at].shape)
            else:
                leaves[at] = jnp.zeros_like(leaves[at])
        batch = self._tensors.where.divided(batch, alone=not self._weights.forward_communicates)
        return self._fn(structure, leaves, batch, _key(seeds, 0, None), values)


def _at_least_single(leaf: Any) -> Any:
    return jnp.promote_types(leaf.dtype, jnp.float32) if is_float(leaf) else leaf.dtype


def _key(seeds: Any, stream: int, impl: Any) -> Any:
    key = jax.random.key(seeds[0], impl=impl)
    return jax.random.fold_in(jax.random.fold_in(key, seeds[1]), stream + 2**31)
