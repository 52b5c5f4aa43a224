"""Digests of the PRNG keys and counts, which are to JAX what a generator is to the others."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hookcore.backends.jax._private import words_of
from hookcore.backends.jax._sharding.placement import Placement, instead_of_set_mesh
from hookcore.backends.jax._weights import JaxWeights


@jax.jit
def _copies(words: list[Any]) -> list[Any]:
    return [jnp.copy(it) for it in words]


class JaxKeys:
    """The model's, and those from which the loss functions get their `key`."""

    def __init__(self, weights: JaxWeights, steps: Collection[Any], where: Placement) -> None:
        self._weights, self._steps, self._where = weights, steps, where
        self._is_on_host = where.mesh is None and jax.default_backend() == "cpu"

    def take(self) -> Any:
        weights = self._weights
        if weights.is_lent and weights.structure.random:
            weights.refresh()
        keys = list(map(weights.leaves.__getitem__, weights.structure.random))
        for step in self._steps:
            keys += step.keys()
        words = list(map(words_of, keys))
        if self._is_on_host or not words:
            return b"".join(words)
        with instead_of_set_mesh(None):  # copied, since the next update is given their memory
            copies = _copies(self._where.readable(words))
        return [it if it.is_fully_addressable else it.addressable_data(0) for it in copies]

    def read(self, taken: Sequence[Any]) -> list[int]:
        """The same on every device."""
        if not self._is_on_host:
            on_host = jax.device_get(list(taken))
            taken = [b"".join(np.asarray(it).tobytes() for it in words) for words in on_host]
        return list(map(zlib.crc32, taken))
