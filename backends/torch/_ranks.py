"""Talking to the other ranks, through torch.distributed."""

from __future__ import annotations

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hookcore.backends.torch._distributed.exit import wait_for_gloo_at_exit
from hookcore.backends.torch._distributed.neighbours import Neighbours, connect
from hookcore.backends.torch._private import timeout_of
from hookcore.engine import Communicator

T = TypeVar("T")

# A group is a set of open connections, so trainers share one for as long as the world lasts.
_host_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_neighbours: weakref.WeakKeyDictionary[Any, Neighbours | None] = weakref.WeakKeyDictionary()


def join_ranks(device: torch.device) -> Communicator:
    """Join the launcher's other processes, unless the script has done so itself."""
    if not dist.is_available():
        return Communicator()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, rank, world_size = next(dist.rendezvous("env://"))
        attempt = _agree_on_a_name(store, rank, world_size)
        dist.init_process_group(
            _backend_for(device),
            store=dist.PrefixStore(f"hookcore/{attempt}", store),
            rank=rank,
            world_size=world_size,
        )
        atexit.register(_leave)
    return TorchRanks() if dist.is_initialized() and dist.get_world_size() > 1 else Communicator()


def _backend_for(device: torch.device) -> str:
    """Builds for Windows have no NCCL, and gloo serves CUDA too."""
    lacks_nccl = device.type == "cuda" and not dist.is_nccl_available()
    return "gloo" if lacks_nccl else dist.get_default_backend_for_device(device)


def _agree_on_a_name(store: Any, rank: int, world_size: int) -> str:
    """A name for this attempt. torchrun's store outlives a restart, with the dead workers'
    addresses in it, and its count of restarts differs between machines that joined apart.
    """
    own = os.urandom(8).hex()
    if rank:
        store.set(f"hookcore/asks/{rank}", own)
        name: str = store.get(f"hookcore/answer/{own}").decode()
        store.set(f"hookcore/{name}/knows/{rank}", "")
        return name
    deadline = time.monotonic() + store.timeout.total_seconds()
    waiting = list(range(1, world_size))
    while waiting := [it for it in waiting if not store.check([f"hookcore/{own}/knows/{it}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Rank {waiting[0]} has not come within {store.timeout}.")
        for key in (f"hookcore/asks/{it}" for it in waiting):
            if store.check([key]):  # perhaps still a dead worker's question
                store.set(f"hookcore/answer/{store.get(key).decode()}", own)
        time.sleep(0.02)
    return own


def _leave() -> None:
    # An orderly end would wait for ranks that are in a collective, and hide the failure.
    if dist.is_initialized() and not (TorchRanks.has_failed or hasattr(sys, "last_value")):
        dist.destroy_process_group()


def host_group(purpose: str) -> Any:
    """A gloo group, whose messages do not queue behind the device's work."""
    groups = _host_groups.setdefault(dist.group.WORLD, {})
    if purpose not in groups:
        groups[purpose] = dist.new_group(backend="gloo", timeout=timeout_of(dist.group.WORLD))
    return groups[purpose]


class TorchRanks(Communicator):
    has_failed = False

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._group = host_group("agreement")
        # Older releases have only the second name, of which newer ones warn.
        self._gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        wait_for_gloo_at_exit()
        if (world := dist.group.WORLD) not in _neighbours:
            seconds = (timeout_of(world) or dist.default_pg_timeout).total_seconds()
            _neighbours[world] = connect(self.rank, self.world_size, self.all_gather, seconds)
        self._neighbours = _neighbours[world]

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        return self.maximum_later(values)()

    def maximum_later(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        if self._neighbours is not None:
            return self._neighbours.maximum_later(values)
        # A gather goes round gloo's ring once, and a reduction twice.
        own = torch.tensor(values, dtype=torch.float64, device="cpu")
        everyone = own.new_empty(self.world_size * len(values))
        work = self._gather(everyone, own, self._group, async_op=True)

        def largest() -> Sequence[float]:
            work.wait()
            return everyone.view(self.world_size, -1).amax(0).tolist()

        return largest

    def all_gather(self, value: T) -> list[T]:
        gathered: list[Any] = [None] * self.world_size
        dist.all_gather_object(gathered, value, self._group)
        return gathered

    def broadcast(self, value: T) -> T:
        holder = [value]
        dist.broadcast_object_list(holder, 0, self._group)
        return holder[0]

    def abandon(self) -> None:
        TorchRanks.has_failed = True
