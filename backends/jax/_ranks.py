"""Talking to the other processes, through JAX's own CPU collectives."""

from __future__ import annotations

import atexit
import os
import pickle
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from hookcore import HookcoreError
from hookcore._io.byte_ranks import ByteCommunicator
from hookcore.backends.jax import _private
from hookcore.backends.jax._sharding.placement import instead_of_set_mesh
from hookcore.engine import Communicator

T = TypeVar("T")

_PIECE_BYTES = 2**24
_TIME_OUT_FLAG = "--xla_cpu_collective_timeout_seconds"
_USUAL_TIME_OUT = 1800


def time_out() -> int:
    """How many seconds a process waits for the others: what the user has told XLA."""
    given = re.findall(rf"{_TIME_OUT_FLAG}=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(given[-1]) if given else _USUAL_TIME_OUT


def join_ranks() -> Communicator:
    """The processes that `jax.distributed.initialize` has connected."""
    return _connected() if jax.process_count() > 1 else Communicator()


@cache
def _connected() -> JaxRanks:
    """Gloo connects at the first message, and allows only 30 seconds for that."""
    ranks = JaxRanks()
    try:
        _private.wait_for_all_processes("hookcore", time_out())
    except jax.errors.JaxRuntimeError as error:
        ranks.abandon()
        raise HookcoreError(
            f"Not all processes have built a Trainer within {time_out()} seconds. Each must; if "
            f"one needs longer, raise {_TIME_OUT_FLAG} in XLA_FLAGS."
        ) from error
    ranks.maximum([0.0])
    return ranks


def _identity(array: Any) -> Any:
    return array


def _sum(rows: Any) -> Any:
    return rows.sum(0, rows.dtype)


def _platform_for_messages(world_size: int) -> str | None:
    """The CPU, whose queue is not the accelerator's, unless it is switched off or stands alone."""
    with suppress(RuntimeError):
        if jax.process_count("cpu") == world_size:
            return "cpu"
    return None


class JaxRanks(ByteCommunicator):
    def __init__(self) -> None:
        self.rank, self.world_size = jax.process_index(), jax.process_count()
        platform = _platform_for_messages(self.world_size)
        first = {device.process_index: device for device in reversed(jax.devices(platform))}
        mesh = Mesh(np.array([first[at] for at in sorted(first)]), ("ranks",))
        self._device = first[jax.process_index(platform)]
        self._by_rank = NamedSharding(mesh, PartitionSpec("ranks"))
        everywhere = NamedSharding(mesh, PartitionSpec())
        self._gather = jax.jit(_identity, out_shardings=everywhere)
        self._add = jax.jit(_sum, out_shardings=everywhere)

    @cached_property
    def _places(self) -> list[int]:
        """Each rank's place in the mesh. A TPU slice numbers its processes in its own way."""
        ranks = self._combined(self._gather, np.array([self.rank], np.int32))
        return np.argsort(ranks[:, 0]).tolist()  # type: ignore[no-any-return]

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        # As bytes, because JAX would narrow float64.
        gathered = self.gather_bytes(np.array(values, np.float64).view(np.uint8))
        return np.array(gathered).view(np.float64).max(axis=0).tolist()  # type: ignore[no-any-return]

    def gather_bytes(self, message: NDArray[Any]) -> Sequence[NDArray[Any]]:
        places, gathered = self._places, self._combined(self._gather, message)
        return [gathered[at] for at in places]

    def broadcast(self, value: T) -> T:
        """As a sum with the others' zeros. In a gather each rank would receive a copy for each."""
        payload = b"" if self.rank else pickle.dumps(value)
        length = int(self.maximum([len(payload)])[0])
        # Few distinct sizes, since JAX compiles for each. Unpickling ignores the padding.
        size = min(_PIECE_BYTES, max(1024, 1 << (length - 1).bit_length()))
        pieces = (payload[at : at + size].ljust(size, b"\0") for at in range(0, length, size))
        sums = (self._combined(self._add, np.frombuffer(it, np.uint32)) for it in pieces)
        return pickle.loads(b"".join(it.tobytes() for it in sums))  # type: ignore[no-any-return]

    def _combined(self, combine: Callable[[Any], Any], own: NDArray[Any]) -> NDArray[Any]:
        parts, shape = [jax.device_put(own[None], self._device)], (self.world_size, len(own))
        spread = jax.make_array_from_single_device_arrays(shape, self._by_rank, parts)
        with instead_of_set_mesh(None):
            return np.asarray(combine(spread))

    def abandon(self) -> None:
        atexit.unregister(_exit_without_waiting)
        atexit.register(_exit_without_waiting)


def _exit_without_waiting() -> None:
    """At exit JAX waits minutes for the other processes, which are waiting for this one."""
    if isinstance(getattr(sys, "last_value", None), Exception):  # an error that nobody caught
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
