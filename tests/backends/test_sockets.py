"""The connections between Paddle's ranks, on loopback."""

import queue
import socket
from concurrent.futures import Future
from contextlib import ExitStack
from threading import Thread

import pytest

from hookcore._io.sockets import SocketCommunicator


@pytest.mark.parametrize("stranger", ["closes", "sends text", "stays silent"])
def test_another_connection_is_dropped_and_the_ranks_meet(stranger):
    shared = queue.Queue()

    def join(rank, share):
        def run():
            try:
                ranks = SocketCommunicator(rank, 2, "127.0.0.1", share, 20)
                gathered.set_result(ranks.all_gather(rank))
            except Exception as error:
                gathered.set_exception(error)

        gathered = Future()
        Thread(target=run, daemon=True).start()
        return gathered

    first = join(0, shared.put)
    address = shared.get(timeout=20)
    with ExitStack() as opened:
        other = socket.create_connection(("127.0.0.1", int(address.split()[0])), 20)
        opened.enter_context(other)
        if stranger == "closes":
            other.close()
        elif stranger == "sends text":
            other.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        second = join(1, lambda _: address)
        assert [first.result(20), second.result(20)] == [[0, 1]] * 2
