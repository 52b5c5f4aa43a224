"""Moving and reading arrays, and preparing batches for `jit`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from hookcore.backends.jax._placement import Placement, whole
from hookcore.backends.jax._structure import is_key
from hookcore.engine import Tensors, host_scalar, map_batch


def _is_numeric(leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufcV"
    return is_array or isinstance(leaf, jax.Array)


def is_traceable(batch: Any) -> bool:
    return all(_is_numeric(it) or isinstance(it, numbers.Number) for it in jax.tree.leaves(batch))


def traceable(batch: Any) -> Any:
    """`batch` as `jit` can take it: other libraries' tensors as arrays, and texts as None."""
    if isinstance(batch, Mapping) and jax.tree_util.all_leaves([batch]):
        batch = dict(batch)  # such as a tokenizer's output
    if type(batch) is dict:
        return {key: traceable(item) for key, item in batch.items()}
    if not jax.tree_util.all_leaves([batch]):
        return jax.tree.map(traceable, batch, is_leaf=lambda node: node is not batch)
    if _is_numeric(batch) or isinstance(batch, numbers.Number):
        return batch
    array = np.asarray(batch) if hasattr(batch, "__array__") else None
    return array if _is_numeric(array) else None


class JaxTensors(Tensors):
    def __init__(self, placement: Placement) -> None:
        self.where, self.device = placement, placement.device
        self.waits_for: Callable[[], Any] = list

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def to_device(self, batch: Any) -> Any:
        return map_batch(self._leaf_to_device, batch)

    def _leaf_to_device(self, leaf: Any) -> Any:
        if not _is_numeric(leaf) or (self.where.is_implicit and isinstance(leaf, jax.Array)):
            return leaf
        return self.where.local_batch_leaf(leaf)

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        array = whole(jax.random.key_data(tensor) if is_key(tensor) else tensor)
        return np.array(array, np.float32 if array.dtype.kind == "V" else None)

    def clone(self, tensor: Any) -> Any:
        return jnp.copy(tensor)

    def keep_scalar(self, value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return host_scalar(value)
        if value.size != 1 or is_key(value):
            return None
        return value.reshape(()) if value.ndim else value

    def read(self, rows: Sequence[Any]) -> list[list[float]]:
        if jax.default_backend() != "cpu":
            rows = jax.device_get(list(rows))  # starts all transfers before it waits for one
        # Through NumPy, which is several times quicker than the arrays' own `tolist`.
        return [
            [float(np.asarray(it)) for it in row] if type(row) is list else np.asarray(row).tolist()
            for row in rows
        ]

    def synchronize(self) -> None:
        jax.block_until_ready(self.waits_for())

    def peak_memory(self) -> int | None:
        device = self.device if self.where.mesh is None else self.where.mesh.local_devices[0]
        return (device.memory_stats() or {}).get("peak_bytes_in_use")

    def placement(self, tensor: Any) -> Any:
        return str(jax.random.key_impl(tensor)) if is_key(tensor) else None

    def place(self, stored: Any, placement: Any) -> Any:
        array = jnp.array(stored)
        return array if placement is None else jax.random.wrap_key_data(array, impl=placement)
