"""Talking to the other ranks."""

import atexit
import functools
import sys
import time

import paddle.distributed as dist

from hookcore._io.sockets import SocketCommunicator
from hookcore.backends.paddle import _private
from hookcore.engine import Communicator

_KEY = "hookcore/address"
_LONGEST_WAIT_SECONDS = 5
_TO_NOTICE_SECONDS = 0.1


def join_ranks() -> Communicator:
    """Join the launcher's other processes, unless the script has done so itself."""
    if dist.get_world_size() == 1:
        return Communicator()
    if not dist.is_initialized():
        dist.init_parallel_env()
    ranks = _connected()
    ranks.before_gradients()
    return ranks


class PaddleRanks(SocketCommunicator):
    """Paddle's gloo groups give up after 30 seconds, whatever PADDLE_PG_TIMEOUT says."""

    def __init__(self) -> None:
        environment, store = dist.ParallelEnv(), _private.rendezvous_store()

        def share(text: str) -> str:
            if text:
                store.set(_KEY, text)
            return str(store.get(_KEY).decode())

        host = environment.trainer_endpoints[0].rpartition(":")[0]
        seconds = environment.pg_timeout / 1000
        super().__init__(dist.get_rank(), dist.get_world_size(), host, share, seconds)
        self._is_on_gloo = dist.get_backend().lower() == "gloo"
        atexit.register(self._leave)

    def _leave(self) -> None:
        """Paddle's store on rank 0 aborts the process if it notices a rank's end while the C++
        library is being unloaded. A finished job would count as failed."""
        if not hasattr(sys, "last_value"):  # after an error the others may be waiting for this one
            self.leave(_LONGEST_WAIT_SECONDS)
            time.sleep(_TO_NOTICE_SECONDS * (self.rank == 0))

    def before_gradients(self) -> None:
        if self._is_on_gloo:
            self.maximum([0.0])


_connected = functools.cache(PaddleRanks)
