"""Starts ranks by forking an interpreter that has imported their framework, which takes seconds.

Each rank has a server of its own, so that ranks differ in their hash seeds as under a launcher.
A forked rank joins its group itself and leaves through Python's own exit.
"""

import gc
import importlib
import os
import random
import runpy
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from hookcore.conformance import _ranks, load_kit

LATE_IMPORTS = {"torch": "torch._dynamo", "jax": "orbax.checkpoint"}


class Forked:
    """What `Ranks` uses of a `Popen`."""

    def __init__(self, server, rank, environment, output):
        self._server, self._code = server, None
        server.send(("start", (rank, environment)))
        (jobs, stdin), (stdout, answers) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        for descriptor in (jobs, answers, output.fileno()):
            send_handle(server, descriptor, None)
        os.close(jobs)
        os.close(answers)
        self.pid = server.recv()

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self._code is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("a rank", timeout)
            time.sleep(0.01)
            self._server.send(("poll", self.pid))
            self._code = self._server.recv()
        return self._code

    def kill(self):
        if self._code is None:  # only a poll frees the id for another process
            os.kill(self.pid, signal.SIGKILL)


@contextmanager
def forking():
    """Within this, `Ranks` forks. No rank or server outlives it."""
    servers = {}

    def start_server(backend):
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, __file__, backend, str(theirs.fileno())]
            options = {"pass_fds": [theirs.fileno()], "stdin": subprocess.DEVNULL}
            stack.enter_context(subprocess.Popen(command, **options))
        stack.enter_context(ours)
        stack.callback(ours.send, ("stop", None))  # a loader's workers may hold the pipe open
        return ours

    def start(ranks, backend, rank, environment):
        for key in {(backend, it) for it in (0, 1, rank)} - servers.keys():  # side by side
            servers[key] = start_server(backend)
        return Forked(servers[backend, rank], rank, environment, ranks._output)

    with ExitStack() as stack, patch.object(_ranks.Ranks, "_start", start):
        try:
            yield
        finally:
            _ranks._close_all()


def keep_compiled_programs(rank):
    """JAX lets only rank 0 write to its cache, so the others would compile everything anew."""
    import jax

    folder = os.path.join(os.environ["JAX_COMPILATION_CACHE_DIR"], f"rank-{rank}")
    jax.config.update("jax_compilation_cache_dir", folder)
    as_if_alone = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
    patch("jax._src.compiler.distributed", as_if_alone).start()


def become_rank(backend, rank, environment, *descriptors):
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.environ.update(environment)
    # A restarted rank must not get the random state that it had before for free.
    np.random.seed()
    if backend in ("torch", "paddle"):
        framework = sys.modules[backend]
        getattr(framework, "manual_seed", framework.seed)(random.getrandbits(31))
    if backend.startswith("jax") and rank:
        keep_compiled_programs(rank)
    sys.argv[1:] = [backend]
    runpy.run_path(_ranks.__file__, run_name="__main__")


def serve(backend, control):
    load_kit(backend)
    importlib.import_module(LATE_IMPORTS.get(backend, "os"))
    gc.freeze()  # or each rank's collections would copy all these pages
    living = set()
    try:
        while True:
            request, argument = control.recv()
            if request == "stop":
                raise EOFError
            if request == "poll":
                pid, status = os.waitpid(argument, os.WNOHANG)
                living.discard(pid)
                control.send(os.waitstatus_to_exitcode(status) if pid else None)
                continue
            descriptors = [recv_handle(control) for _ in range(3)]
            if (pid := os.fork()) == 0:
                break
            living.add(pid)
            for descriptor in descriptors:
                os.close(descriptor)
            control.send(pid)
    except (EOFError, ConnectionError, KeyboardInterrupt):
        for pid in living:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        os._exit(0)
    control.close()
    become_rank(backend, *argument, *descriptors)


if __name__ == "__main__":
    del sys.path[0]  # the folders in tests/ are named like packages
    serve(sys.argv[1], Connection(int(sys.argv[2])))
