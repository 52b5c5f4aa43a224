"""Moving and reading arrays, and preparing batches for `jit`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from hookcore._contracts.digests import host_digest
from hookcore._data.batches import map_batch
from hookcore._data.outputs import host_scalar
from hookcore._io.memory import free_host_memory
from hookcore.backends.jax._model.structure import is_key
from hookcore.backends.jax._sharding.placement import Placement, instead_of_set_mesh, whole
from hookcore.engine import Tensors

_SHARDED = "sharded"
_NO_MEMORY = ("RESOURCE_EXHAUSTED", "Out of memory", "YNNPACK operation failed")
"""The last is all that a CPU's kernel says when it cannot get its own scratch memory."""


@jax.jit
def _norms(tensors: list[Any]) -> Any:
    def norm(tensor: Any) -> Any:
        sizes = jnp.abs(tensor.astype(jnp.promote_types(tensor.dtype, jnp.float32)))
        largest = jnp.max(sizes, initial=0)
        unit = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)  # or squares overflow
        return unit * jnp.sqrt(jnp.sum(jnp.square(sizes / unit)))

    return jnp.stack(list(map(norm, tensors)))


@jax.jit
def _digests(tensors: list[Any]) -> Any:
    def digest(tensor: Any) -> Any:
        if jnp.iscomplexobj(tensor):
            tensor = jnp.stack([tensor.real, tensor.imag])
        if tensor.dtype == jnp.bool_ or jax.dtypes.itemsize_bits(tensor.dtype) < 8:
            tensor = tensor.astype(jnp.float32)
        kind = f"u{min(4, tensor.dtype.itemsize)}"
        words = jnp.atleast_1d(jax.lax.bitcast_convert_type(tensor, kind)).astype(jnp.uint32)
        # By axes and not flattened, which would gather a sharded array.
        places = sum(
            jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
            * np.uint32(math.prod(words.shape[axis + 1 :]) % 2**32)
            for axis in range(words.ndim)
        )
        # Each word has an odd factor that follows no line, so that another order shows. A
        # wrapping sum would lose the high bits, which are therefore mixed into the low ones.
        mixed = (places + 1) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA77)
        return jnp.sum((words ^ words >> 15) * (mixed ^ mixed >> 13 | 1), dtype=jnp.uint32)

    return jnp.stack([digest(jax.random.key_data(it) if is_key(it) else it) for it in tensors])


@jax.jit
def _weighted_mean(values: list[Any], weights: list[Any]) -> Any:
    numbers, shares = jnp.array(values, float), jnp.array(weights, float)
    return jnp.where(shares > 0, numbers * shares, 0).sum() / shares.sum()


def _host_digest(value: Any) -> int:
    if isinstance(value, jax.Array):
        value = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return host_digest(value)


def _read_alike(rows: Sequence[Any]) -> list[list[float]] | None:
    """Vectors of one length and type, straight from their memory."""
    try:
        views = [memoryview(it) for it in reversed(rows)][::-1]  # one wait, for the latest
    except (BufferError, TypeError):
        return None
    kinds = set(map(attrgetter("format", "shape"), views))
    if len(kinds) > 1 or views[0].ndim != 1:
        return None
    joined = np.frombuffer(b"".join(views), views[0].format)
    return joined.reshape(len(views), *views[0].shape or ()).tolist()  # type: ignore[no-any-return]


class JaxTensors(Tensors):
    def __init__(self, placement: Placement) -> None:
        self.where, self.device = placement, placement.device
        self._is_on_cpu = jax.default_backend() == "cpu"
        # There a look at the memory costs less than a call.
        self._is_on_host = placement.mesh is None and self._is_on_cpu
        self.waits_for: Callable[[], Any] = list

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def to_device(self, batch: Any) -> Any:
        return map_batch(self._leaf_to_device, batch)

    def send_ahead(self, batch: Any) -> Any:
        # The batches of several processes are joined on the host.
        return batch if self.where.ranks.world_size > 1 else self.to_device(batch)

    def _leaf_to_device(self, leaf: Any) -> Any:
        if self.where.is_implicit and isinstance(leaf, jax.Array):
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
        if not self._is_on_cpu:
            rows = jax.device_get(list(rows))  # starts all transfers before it waits for one
        elif self._is_on_host and len(rows) > 1 and (alike := _read_alike(rows)) is not None:
            return alike
        # Through NumPy, which is several times quicker than the arrays' own `tolist`.
        return [
            [float(np.asarray(it)) for it in row] if type(row) is list else np.asarray(row).tolist()
            for row in rows
        ]

    def norms(self, tensors: Sequence[Any]) -> list[float]:
        if not tensors:
            return []
        with instead_of_set_mesh(None):
            return self.read([_norms(self.where.readable(tensors))])[0]

    @cached_property
    def _only_arrays(self) -> set[type]:
        with jax.core.eval_context():
            return {type(jax.device_put(0))}

    def digests(self, values: Sequence[Any]) -> Any:
        if self._is_on_host:
            are_arrays = set(map(type, values)) == self._only_arrays
            return self.weight_digests(values) if are_arrays else list(map(_host_digest, values))
        on_host = [None if self.is_tensor(it) else host_digest(it) for it in values]
        tensors = [it for it in values if self.is_tensor(it)]
        with instead_of_set_mesh(None):
            return on_host, [_digests([self._own_part(it)]) for it in tensors]

    def weight_digests(self, weights: Sequence[Any]) -> Any:
        if self._is_on_host:
            try:  # where they lie, in half the time of a way through NumPy
                return list(map(xxh3_64_intdigest, weights))
            except (BufferError, TypeError):  # a key, a sharded one, or a type that Python lacks
                return list(map(_host_digest, weights))
        with instead_of_set_mesh(None):
            return [None] * len(weights), [_digests(self.where.readable(weights))]

    @property
    def digest_method(self) -> str:
        return super().digest_method if self._is_on_host else "sums by place in jax"

    def _own_part(self, tensor: Any) -> Any:
        return tensor if tensor.is_fully_addressable else tensor.addressable_data(0)

    def read_digests(self, digests: Sequence[Any]) -> list[list[int]]:
        if self._is_on_host:
            return list(digests)
        found = []
        for on_host, arrays in jax.device_get(list(digests)):
            # Folded, since the low half alone is to tell one tensor's digests apart.
            numbers = (number ^ number >> 16 for it in arrays for number in it.tolist())
            found.append([next(numbers) if it is None else int(it) for it in on_host])
        return found

    def synchronize(self) -> None:
        jax.block_until_ready(self.waits_for())

    def concat(self, tensors: Sequence[Any]) -> Any:
        return jnp.concatenate(tensors)

    def weighted_mean(self, values: Sequence[Any], weights: Sequence[Any]) -> Any:
        with instead_of_set_mesh(None):
            return _weighted_mean(list(values), list(weights))

    def is_out_of_memory(self, error: BaseException) -> bool:
        is_told = isinstance(error, jax.errors.JaxRuntimeError) and any(
            it in str(error) for it in _NO_MEMORY
        )
        return is_told or isinstance(error, MemoryError)

    def raise_late_errors(self, results: Any) -> None:
        jax.block_until_ready(results)

    def free_memory(self) -> int | None:
        """For each device, in bytes; None if that cannot be known."""
        if "bytes_limit" in (stats := self._memory()):
            return stats["bytes_limit"] - stats["bytes_in_use"]
        free = free_host_memory() if self._is_on_cpu else None
        return free and free // (len(self.where.mesh.local_devices) if self.where.mesh else 1)

    def peak_memory(self) -> int | None:
        return self._memory().get("peak_bytes_in_use")

    def accelerator_use(self) -> dict[str, float]:
        used = self._memory().get("bytes_in_use")
        return {} if used is None else {"memory_bytes": used}

    def _memory(self) -> dict[str, int]:
        device = self.device if self.where.mesh is None else self.where.mesh.local_devices[0]
        return device.memory_stats() or {}

    def placement(self, tensor: Any) -> Any:
        if is_key(tensor):
            return str(jax.random.key_impl(tensor))
        return None if tensor.sharding.is_fully_replicated else _SHARDED

    def place(self, stored: Any, placement: Any) -> Any:
        if placement == _SHARDED and isinstance(stored, jax.Array):
            return stored
        array = jnp.array(whole(stored))
        return (
            array
            if placement in (None, _SHARDED)
            else jax.random.wrap_key_data(array, impl=placement)
        )
