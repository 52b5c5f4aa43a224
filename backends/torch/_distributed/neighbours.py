"""The smallest messages between ranks on one machine, sent by the training thread itself.

Through gloo each passes three threads, which takes milliseconds where the cores are busy. Each
rank talks to every other, so that it can take an answer late without holding up the rest.
"""

from __future__ import annotations

import os
import socket
import tempfile
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Listener
from typing import Any

from hookcore._io.peers import Peers, RankLost

_MOST_RANKS = 32  # each has a connection to every other


def connect(
    rank: int, world_size: int, all_gather: Callable[[Any], list[Any]], seconds: float
) -> Neighbours | None:
    """None, on all ranks, unless each can reach the others through the file system."""
    if world_size > _MOST_RANKS:
        return None
    with ExitStack() as opened:
        address, earlier = None, None
        if hasattr(socket, "AF_UNIX"):
            with suppress(OSError):
                folder = opened.enter_context(tempfile.TemporaryDirectory(prefix="hookcore-"))
                listener = Listener(os.path.join(folder, "rank"), "AF_UNIX", world_size)
                address = opened.enter_context(listener).address
        if all(addresses := all_gather(address)):
            with suppress(OSError):
                earlier = {at: Client(addresses[at], "AF_UNIX") for at in range(rank)}
        if not all(all_gather(earlier is not None)) or earlier is None:
            return None
        for peer in earlier.values():
            peer.send_bytes(bytes([rank]))
        later = [listener.accept() for _ in range(rank + 1, world_size)]
        return Neighbours(Peers(rank, earlier | {it.recv_bytes()[0]: it for it in later}, seconds))


class Neighbours:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._open: deque[list[Sequence[float]]] = deque()
        """For each exchange that is not over, the oldest first: the values that have come."""

    def maximum_later(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        own = array("d", values)
        each: list[Sequence[float]] = [own]
        self._open.append(each)
        self._peers.send(own.tobytes())
        rank, others = self._peers.rank, len(self._peers.ranks)

        def largest() -> Sequence[float]:
            while len(each) <= others:  # earlier answers come first, wanted or not
                self._receive_one()
            if len(set(map(len, each))) > 1:
                raise RankLost(
                    "The ranks are out of step. Does a hook call barrier() or evaluate() on only "
                    "some of them?"
                )
            # In the order of the ranks, since a NaN wins or loses by its place.
            return list(map(max, *each[1 : rank + 1], own, *each[rank + 1 :]))

        return largest

    def _receive_one(self) -> None:
        each = self._open[0]
        each.append(array("d", self._peers.receive(self._peers.ranks[len(each) - 1])))
        if len(each) > len(self._peers.ranks):
            self._open.popleft()
