"""A rank's open connections to other ranks, over any kind of socket."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from hookcore._contracts.errors import HookcoreError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


class RankLost(HookcoreError, RuntimeError):
    """Another rank has ended, is late or is out of step. A RuntimeError too, like gloo's."""


class Peers:
    """Whole messages, in order, each awaited for at most `seconds`."""

    def __init__(self, rank: int, connections: dict[int, Connection], seconds: float) -> None:
        self.rank, self._seconds = rank, seconds
        self.connections = dict(sorted(connections.items()))
        self.ranks = list(self.connections)

    def send(self, message: bytes) -> None:
        """To each of them."""
        for connection in self.connections.values():
            with suppress(ConnectionError):  # its end is reported where its answer is needed
                connection.send_bytes(message)

    def receive(self, rank: int) -> bytes:
        try:
            if self.connections[rank].poll(self._seconds):
                return self.connections[rank].recv_bytes()
        except (EOFError, ConnectionError):
            raise RankLost(f"Rank {rank} has ended, so this one cannot continue.") from None
        raise RankLost(
            f"Timed out: rank {self.rank} has waited {self._seconds:g} s for rank {rank}."
        )
