"""Talking to the other ranks."""

import functools

import paddle.distributed as dist

from hookcore.backends.paddle import _private
from hookcore.engine import Communicator, SocketCommunicator

_KEY = "hookcore/address"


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

    def before_gradients(self) -> None:
        if self._is_on_gloo:
            self.maximum([0.0])


_connected = functools.cache(PaddleRanks)
