"""Talking to the other ranks, through paddle.distributed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray

from hookcore.engine import ByteCommunicator, Communicator


def join_ranks() -> Communicator:
    """Join the launcher's other processes, unless the script has done so itself."""
    if dist.get_world_size() == 1:
        return Communicator()
    if not dist.is_initialized():
        dist.init_parallel_env()
    return PaddleRanks()


@functools.cache
def _host_group() -> Any:
    """A gloo group, whose messages do not queue behind the device's work."""
    return None if dist.get_backend().lower() == "gloo" else dist.new_group(backend="gloo")


class PaddleRanks(ByteCommunicator):
    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._group = _host_group()

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        message = paddle.to_tensor(np.array(values, np.float64), place=paddle.CPUPlace())
        dist.all_reduce(message, dist.ReduceOp.MAX, self._group)
        return message.tolist()  # type: ignore[no-any-return]

    def gather_bytes(self, message: NDArray[Any]) -> Sequence[NDArray[Any]]:
        gathered: list[Any] = []
        dist.all_gather(gathered, paddle.to_tensor(message, place=paddle.CPUPlace()), self._group)
        return [it.numpy() for it in gathered]
