"""Messages between ranks over plain connections, where the framework's time-out is fixed."""

from __future__ import annotations

import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from hookcore._contracts.protocols import Communicator
from hookcore._io.peers import Peers

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

T = TypeVar("T")


class SocketCommunicator(Communicator):
    """Every rank talks to rank 0, which listens on `host` only until all have come.

    `share` must return on every rank what it was given on rank 0.
    """

    def __init__(
        self, rank: int, world_size: int, host: str, share: Callable[[str], str], seconds: float
    ) -> None:
        from multiprocessing.connection import Client

        self.rank, self.world_size = rank, world_size
        connections: dict[int, Connection]
        if rank:
            port, secret = share("").split()
            connections = {0: Client((host, int(port)), authkey=secret.encode())}
            connections[0].send(rank)
        else:
            secret = os.urandom(16).hex()
            with socket.create_server((host, 0)) as server:
                share(f"{server.getsockname()[1]} {secret}")
                connections = _admit(server, secret.encode(), world_size - 1)
        self._peers = Peers(rank, connections, seconds)
        for peer in connections.values():
            with socket.fromfd(peer.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
                same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def leave(self, seconds: float) -> None:
        """At exit: rank 0 waits up to that long until the other ranks' processes have ended."""
        deadline = time.monotonic() + seconds
        for peer in self._peers.connections.values():
            if self.rank:
                os.dup(peer.fileno())  # so that it closes with the process, not with Python
            else:
                peer.poll(max(0, deadline - time.monotonic()))

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        own = [float(it) for it in values]
        return self._exchange(own, lambda each: [max(it) for it in zip(*each, strict=True)])  # type: ignore[no-any-return]

    def all_gather(self, value: T) -> list[T]:
        return self._exchange(value, list)  # type: ignore[no-any-return]

    def broadcast(self, value: T) -> T:
        return self._exchange(None if self.rank else value, lambda each: each[0])  # type: ignore[no-any-return]

    def _exchange(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        peers = self._peers
        if self.rank:
            peers.send(pickle.dumps(value))
            return pickle.loads(peers.receive(0))
        others = [pickle.loads(peers.receive(rank)) for rank in peers.ranks]
        peers.send(answer := pickle.dumps(combine([value, *others])))
        return pickle.loads(answer)


def _admit(server: socket.socket, secret: bytes, count: int) -> dict[int, Connection]:
    """Wait for `count` ranks. Any other connection is dropped, and holds up none of them."""
    from multiprocessing import AuthenticationError, connection

    admitted: dict[int, Connection] = {}
    callers: set[socket.socket] = set()

    def examine(caller: socket.socket) -> None:
        with caller:
            peer = connection.Connection(caller.dup().detach())
            try:
                connection.deliver_challenge(peer, secret)
                connection.answer_challenge(peer, secret)
                rank = peer.recv()
                callers.discard(caller)
                admitted[rank] = peer
            except (OSError, EOFError, AuthenticationError):
                peer.close()

    server.settimeout(0.02)
    while len(admitted) < count:
        with suppress(TimeoutError, ConnectionError):
            caller = server.accept()[0]
            caller.setblocking(True)
            callers.add(caller)
            threading.Thread(target=examine, args=(caller,), daemon=True).start()
    for caller in list(callers):
        with suppress(OSError):  # it has been closed
            caller.shutdown(socket.SHUT_RDWR)
    return admitted
