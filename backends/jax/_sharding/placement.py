"""Where arrays live: on one device, or on a mesh over which batches are divided."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from hookcore import ConfigError
from hookcore.backends.jax._compiled.batches import is_numeric, mapped
from hookcore.backends.jax._model.structure import is_key
from hookcore.engine import Communicator

_DATA_AXES = ("data", "batch", "dp", "fsdp", "replica")
_MODEL_AXES = ("model", "tensor", "tp", "mp")


def whole(array: Any) -> Any:
    """`array` on the host. If other processes hold parts of it, all must ask."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def instead_of_set_mesh(mesh: Mesh | None) -> AbstractContextManager[Any]:
    """JAX refuses arrays of any other mesh than the one that `jax.set_mesh` has set."""
    theirs = jax.sharding.get_mesh()
    return nullcontext() if theirs.empty or theirs == mesh else jax.set_mesh(mesh)


class Placement:
    def __init__(
        self, wanted: Any, leaves: list[Any], ranks: Communicator, *, deterministic: bool = False
    ) -> None:
        self.ranks = ranks
        # Not through XLA_FLAGS, which has been read by the time that a model exists.
        options = {"xla_gpu_deterministic_ops": True} if deterministic else None
        self.jit: Callable[..., Any] = partial(jax.jit, compiler_options=options)
        """For the outermost function of whatever runs the user's code."""
        self.mesh: Mesh | None = None
        self._default: Any = None
        self.everywhere: NamedSharding | None = None
        """A whole copy on each device of the mesh."""
        self.device = _choose(wanted, leaves)
        if isinstance(self.device, Mesh):
            # Automatic axes, so that a loss written for one device need not know of the mesh,
            # unless the user has set this mesh for all code.
            automatic = Mesh(self.device.devices, self.device.axis_names)
            self.mesh = self.device if self.device == jax.sharding.get_mesh() else automatic
            self._default = self.everywhere = NamedSharding(self.mesh, PartitionSpec())
            names = self.mesh.axis_names
            others = [it for it in names if it not in _MODEL_AXES]
            self._batch_axes = tuple([it for it in names if it in _DATA_AXES] or others[:1])
            self._batch_spec = PartitionSpec(self._batch_axes or None)
            self.local_mesh = _local_part(self.mesh, self._batch_axes)
        elif len(jax.local_devices()) > 1 or self.device != jax.local_devices()[0]:
            self._default = SingleDeviceSharding(self.device)
        if ranks.world_size > 1 and (self.mesh is None or self.mesh.size != jax.device_count()):
            raise ConfigError(
                'With several processes, device must be "auto" or a mesh of them all.'
            )

    @property
    def is_implicit(self) -> bool:
        """Whether `jit` puts NumPy batches in the right place by itself."""
        return self._default is None

    def context(self, *, alone: bool = False) -> AbstractContextManager[Any]:
        """For work on the mesh, or on this process's part of it."""
        return instead_of_set_mesh(self.local_mesh if alone and self.mesh else self.mesh)

    def readable(self, arrays: Sequence[Any]) -> list[Any]:
        """The same, in a form on which this process can compute alone, if it holds them whole."""
        is_ours = self.ranks.world_size > 1 and all(it.is_fully_replicated for it in arrays)
        return [it.addressable_data(0) if is_ours else it for it in arrays]

    def own(self, value: Any, like: Any = None) -> Any:
        """A copy that may be donated, placed as `like` is or else as suits `value`."""
        if is_key(value):
            data = self.own(jax.random.key_data(value))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        dtype = jnp.result_type(value) if like is None else like.dtype
        if self._default is None:
            # jnp.array copies, where device_put would alias; the dtype drops any weak type.
            return jnp.array(value, dtype=dtype)
        sharding = self._sharding_of(value if like is None else like)
        if isinstance(value, jax.Array) and value.sharding.device_set == sharding.device_set:
            return jax.device_put(jnp.array(value, dtype=dtype), sharding)
        host = np.array(whole(value), dtype=dtype)
        # Unlike device_put, this does not talk to other processes.
        return jax.make_array_from_callback(
            host.shape, sharding, lambda index: host[index].copy(), dtype
        )

    def _sharding_of(self, value: Any) -> Any:
        sharding = getattr(value, "sharding", None)
        if self.mesh is None or not isinstance(sharding, NamedSharding):
            return self._default
        is_ours = sharding.mesh.axis_names == self.mesh.axis_names
        return NamedSharding(self.mesh, sharding.spec) if is_ours else self._default

    def agreed(self, leaves: list[Any]) -> list[Any]:
        """Rank 0's initial values, for leaves that each process has made by itself."""
        if self.ranks.world_size == 1:
            return leaves

        def from_main(leaf: Any) -> Any:
            if not getattr(leaf, "is_fully_addressable", True):
                return leaf
            if is_key(leaf):
                data = from_main(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            return self.ranks.broadcast(np.asarray(leaf))

        return [from_main(leaf) for leaf in leaves]

    def _batch_sharding(self, mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
        """Divided along the first axis where that comes out even, and copied where not."""
        divides = shape and shape[0] % self._parts(mesh) == 0
        return NamedSharding(mesh, self._batch_spec if divides else PartitionSpec())

    def divided(self, batch: Any, *, alone: bool = False) -> Any:
        """While tracing: divide the arrays that have been copied to each device, as only the
        compiler can do unevenly. Otherwise each would compute all of a short last batch."""
        mesh = self.local_mesh if alone and self.mesh else self.mesh
        if mesh is None or mesh.explicit_axes:
            return batch
        parts, sharding = self._parts(mesh), NamedSharding(mesh, self._batch_spec)

        def divide(leaf: Any) -> Any:
            is_uneven = isinstance(leaf, jax.Array) and leaf.ndim and leaf.shape[0] % parts
            is_worth_it = is_uneven and leaf.shape[0] > parts
            return jax.lax.with_sharding_constraint(leaf, sharding) if is_worth_it else leaf

        return mapped(divide, batch)

    def _parts(self, mesh: Mesh) -> int:
        return math.prod(mesh.shape[axis] for axis in self._batch_axes)

    def local_batch_leaf(self, leaf: Any) -> Any:
        """An array of a batch on this process's devices."""
        if not is_numeric(leaf):
            return leaf
        if self.mesh is None:
            return jax.device_put(leaf, self._default)
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return leaf
        return jax.device_put(leaf, self._batch_sharding(self.local_mesh, np.shape(leaf)))

    @cached_property
    def _own_parts(self) -> int:
        """How many of the parts of a divided batch lie on this process's devices."""
        assert self.mesh is not None
        shape = (self._parts(self.mesh),)
        places: Any = self._batch_sharding(self.mesh, shape).addressable_devices_indices_map(shape)
        return len({index[0].start for index in places.values()})

    def can_join(self, samples: int) -> bool:
        """Whether each process's batch of this size can be one part of a global array."""
        if self.mesh is None:
            return False
        own, everyone = self._own_parts, self._parts(self.mesh)
        return everyone == own * self.ranks.world_size and samples % own == 0

    def joined_leaf(self, leaf: Any) -> Any:
        """This process's part of the batch that all processes train on together."""
        assert self.mesh is not None
        return jax.make_array_from_process_local_data(
            NamedSharding(self.mesh, self._batch_spec), np.asarray(leaf)
        )

    def own_rows(self, leaf: Any) -> Any:
        """This process's rows of a result for a joined batch, which every process has whole."""
        assert self.mesh is not None
        host = leaf.addressable_data(0)
        if not leaf.ndim:
            return host
        rows = np.arange(len(leaf))
        places: Any = self._batch_sharding(self.mesh, rows.shape).devices_indices_map(rows.shape)
        owners = np.full(len(leaf), self.ranks.world_size)
        for device, index in places.items():  # a row that several hold goes to the first
            owners[index] = np.minimum(owners[index], device.process_index)
        with instead_of_set_mesh(None):
            return host[rows[owners == self.ranks.rank]]

    def shared_leaf(self, leaf: Any) -> Any:
        """A global array from one that every process has whole."""
        assert self.mesh is not None
        host = np.asarray(leaf, dtype=jnp.result_type(leaf))
        return jax.make_array_from_callback(
            host.shape,
            self._batch_sharding(self.mesh, host.shape),
            lambda index: host[index],
            host.dtype,
        )

    def local_copy(self, leaf: Any) -> Any:
        """A global array, whole on this process's devices, for work that needs no other."""
        assert self.mesh is not None
        if is_key(leaf):
            data = self.local_copy(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        sharding = NamedSharding(self.local_mesh, PartitionSpec())
        if leaf.is_fully_replicated:
            copies = [shard.data for shard in leaf.addressable_shards]
            return jax.make_array_from_single_device_arrays(leaf.shape, sharding, copies)
        return jax.device_put(whole(leaf), sharding)


def _local_part(mesh: Mesh, batch_axes: tuple[str, ...]) -> Mesh:
    try:
        devices = mesh.local_mesh.devices
    except ValueError:  # this process's devices are not one block of the mesh
        along = (*batch_axes, *mesh.axis_names)[0]
        shape = [-1 if name == along else 1 for name in mesh.axis_names]
        devices = np.array(mesh.local_devices).reshape(shape)
    return Mesh(devices, mesh.axis_names, mesh.axis_types)


def _choose(wanted: Any, leaves: list[Any]) -> Any:
    if isinstance(wanted, Mesh | jax.Device):
        return wanted
    if wanted == "auto":
        if not (theirs := jax.sharding.get_mesh()).empty:
            return theirs
        placed = [leaf.sharding for leaf in leaves if getattr(leaf, "committed", False)]
        for sharding in placed:
            if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
                return sharding.mesh
        if placed and jax.process_count() == 1:
            return next(iter(placed[0].device_set))
        devices = jax.devices()
    else:
        platform, _, index = str(wanted).partition(":")
        try:
            devices = jax.devices(platform)
            devices = [devices[int(index)]] if index else devices
        except (RuntimeError, ValueError, IndexError) as error:
            raise ConfigError(
                f'JAX cannot use device={wanted!r} here ({error}). Use "auto" or "cpu".'
            ) from error
    return Mesh(np.array(devices), ("data",)) if len(devices) > 1 else devices[0]
