"""Leaving the process with the exit code that was meant.

A gloo thread frees a message after its sender has been told that it is done, and needs the GIL for
that. If Python begins to shut down meanwhile, the process dies of SIGABRT: a finished job counts as
failed, and a preempted one is not requeued. `destroy_process_group` is no cure, since the threads
live for as long as any wrapper, mesh or traceback refers to their group.
"""

from __future__ import annotations

import atexit
import functools
import time
from contextlib import suppress

from hookcore.backends.torch._private import gloo_threads

_PAUSE_SECONDS = 0.02
_LONGEST_WAIT_SECONDS = 30


@functools.cache
def wait_for_gloo_at_exit() -> None:
    atexit.register(_wait_for_gloo)


def _wait_for_gloo() -> None:
    """Until each thread has slept through a pause in which it could have had the GIL.

    One that waits for a lost rank sleeps too. Without /proc, this is a single pause.
    """
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        before = _activity()
        time.sleep(_PAUSE_SECONDS)
        if _activity() == before and not any(it.startswith(b"State:\tR") for it in before):
            return


def _activity() -> list[bytes]:
    """Whether each thread can run, and how often it has."""
    lines: list[bytes] = []
    for thread in gloo_threads():
        with suppress(OSError):  # it has ended
            lines += (thread / "status").read_bytes().splitlines()
    return [it for it in lines if it.startswith(b"State:") or b"ctxt_switches:" in it]
