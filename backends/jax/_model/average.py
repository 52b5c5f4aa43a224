"""The moving average of a JAX model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from hookcore.backends.jax._model.buffers import power_iteration
from hookcore.backends.jax._model.structure import Structure, is_float
from hookcore.backends.jax._sharding.placement import Placement
from hookcore.engine import Average


class _Averaged(Protocol):
    """What an average reads of the weights, which in turn know their averages."""

    structure: Structure

    def tensors(self) -> dict[str, Any]: ...
    def trainable(self) -> dict[str, bool]: ...


def blend(averages: list[Any], live: list[Any], share: Any, blends: tuple[bool, ...]) -> list[Any]:
    return [
        old + share * (new.astype(old.dtype) - old) if is_blended else jnp.copy(new)
        for old, new, is_blended in zip(averages, live, blends, strict=True)
    ]


_blend = jax.jit(blend, donate_argnums=0, static_argnums=3)
_estimates = lru_cache(maxsize=8)(power_iteration)


class JaxAverage(Average):
    """A frozen parameter is its own average, until just before an update first moves it."""

    def __init__(self, weights: _Averaged, placement: Placement, include_buffers: bool) -> None:
        self._weights, self._placement, self._include_buffers = weights, placement, include_buffers
        self._averages: dict[str, Any] = {}
        self._live_names: list[str] | None = None
        self._catch_up()

    def start(self, moving: Mapping[str, Any]) -> None:
        """These parameters, with their present values, are about to be moved."""
        for name in moving.keys() - self._averages.keys():
            self._averages[name] = _copy(moving[name], blends=True)
            self._live_names = None

    def _catch_up(self) -> None:
        """Start an average for each tensor that is new, resized or no longer frozen."""
        live, flags, known = self._weights.tensors(), self._weights.trainable(), self._averages
        self._averages = {
            name: known[name]
            if name in known and known[name].shape == it.shape
            else _copy(it, blends=self._is_blended(name, it, flags))
            for name, it in live.items()
            if name in known or flags.get(name, True)
        }
        self._blends = tuple(self._is_blended(it, live[it], flags) for it in self._averages)
        self._live_names = list(live)

    def _is_blended(self, name: str, tensor: Any, parameters: Collection[str]) -> bool:
        is_included = name in parameters or (
            self._include_buffers and name not in _estimates(self._weights.structure)
        )
        return is_included and is_float(tensor)

    def _is_current(self, live: Mapping[str, Any]) -> bool:
        return list(live) == self._live_names and all(
            live[name].shape == it.shape for name, it in self._averages.items()
        )

    def update(self, decay: float) -> None:
        live = self._weights.tensors()
        if not self._is_current(live):
            self._catch_up()
        old = self._averages
        new = _blend(list(old.values()), [live[name] for name in old], 1 - decay, self._blends)
        self._averages = dict(zip(old, new, strict=True))

    def tensors(self) -> dict[str, Any]:
        return {**self._weights.tensors(), **self.own_tensors()}

    def own_tensors(self) -> dict[str, Any]:
        self._catch_up()
        return dict(self._averages)

    def load(self, values: Mapping[str, Any]) -> None:
        live, flags = self._weights.tensors(), self._weights.trainable()
        self._averages, self._live_names = {}, None
        for name, value in values.items():
            like = None  # for a tensor that a hook is about to make again
            if name in live and live[name].shape == value.shape:
                dtype = _dtype(live[name], self._is_blended(name, live[name], flags))
                like = jax.ShapeDtypeStruct(value.shape, dtype, sharding=live[name].sharding)
            self._averages[name] = self._placement.own(value, like)


def _dtype(tensor: Any, blends: bool) -> Any:
    return jnp.promote_types(tensor.dtype, jnp.float32) if blends else tensor.dtype


def _copy(tensor: Any, *, blends: bool) -> Any:
    return jnp.array(tensor, _dtype(tensor, blends))
