"""Talking to the other processes, through JAX's own CPU collectives."""

from __future__ import annotations

import atexit
import os
import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from hookcore import HookcoreError
from hookcore._io.byte_ranks import ByteCommunicator
from hookcore.backends.jax import _private
from hookcore.backends.jax._sharding.placement import instead_of_set_mesh
from hookcore.engine import Communicator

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


class JaxRanks(ByteCommunicator):
    def __init__(self) -> None:
        self.rank, self.world_size = jax.process_index(), jax.process_count()
        # One CPU device for each process: its queue is not the accelerator's.
        first = {device.process_index: device for device in reversed(jax.devices("cpu"))}
        mesh = Mesh(np.array([first[rank] for rank in range(self.world_size)]), ("ranks",))
        self._device, self._by_rank = first[self.rank], NamedSharding(mesh, PartitionSpec("ranks"))
        self._gather = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        # As bytes, because JAX would narrow float64.
        gathered = self.gather_bytes(np.array(values, np.float64).view(np.uint8))
        return np.array(gathered).view(np.float64).max(axis=0).tolist()  # type: ignore[no-any-return]

    def gather_bytes(self, message: NDArray[Any]) -> Sequence[NDArray[Any]]:
        own = [jax.device_put(message[None], self._device)]
        shape = (self.world_size, len(message))
        spread = jax.make_array_from_single_device_arrays(shape, self._by_rank, own)
        with instead_of_set_mesh(None):
            return list(np.asarray(self._gather(spread)))

    def abandon(self) -> None:
        atexit.unregister(_exit_without_waiting)
        atexit.register(_exit_without_waiting)


def _exit_without_waiting() -> None:
    """At exit JAX waits minutes for the other processes, which are waiting for this one."""
    if isinstance(getattr(sys, "last_value", None), Exception):  # an error that nobody caught
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
