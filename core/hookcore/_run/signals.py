"""Turning signals into requests that the loop serves at a boundary."""

import _thread
import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, TypeVar

from hookcore._contracts.errors import Preempted
from hookcore._state.requests import Requests

_log = logging.getLogger("hookcore")

_PATIENCE_SECONDS = 2.5
_WARNINGS = [getattr(signal, it) for it in ("SIGUSR1", "SIGHUP") if hasattr(signal, it)]
_READS = ("fetch", "timed_call", "next_batches")
_reading: set[CodeType] = set()

F = TypeVar("F", bound=Callable[..., Any])


def may_be_given_up(function: F) -> F:
    """Marks a read of data that a signal may end by raising. The read itself pays nothing."""
    _reading.add(function.__code__)
    return function


def exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Preempted()


class Signals:
    def __init__(self, requests: Requests, *, is_alone: bool) -> None:
        self._requests, self._is_alone = requests, is_alone
        self._interrupts = 0
        self._guard = _thread.allocate_lock()
        self._is_open = self._is_nudged = self._has_said = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only the main thread can handle signals; on another this does nothing."""
        self._process, self._is_open = os.getpid(), True
        earlier: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            # None is a handler from outside Python, which could not be put back.
            ours = [
                it for it in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(it) is not None
            ]
            ours += [it for it in _WARNINGS if signal.getsignal(it) == signal.SIG_DFL]
            earlier = {number: signal.signal(number, self._handle) for number in ours}
        self._can_nudge = signal.SIGTERM in earlier and hasattr(signal, "pthread_kill")
        try:
            yield
        finally:
            with self._guard:
                self._is_open = False
            for number, handler in earlier.items():
                signal.signal(number, handler)
            received, self._requests.signal = self._requests.signal, 0
        if received:  # too late for the last boundary, but not to be swallowed
            raise exception_for(received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child, which pools stop with SIGTERM
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if self._is_nudged and number == signal.SIGTERM:
            self._is_nudged = False
            self._give_up_reading(frame)
            return
        self._interrupts += number == signal.SIGINT
        if self.is_impatient():
            raise KeyboardInterrupt
        if not self._requests.signal and self._can_nudge:
            _thread.start_new_thread(self._nudge, ())  # `threading` takes locks that may be held
        self._requests.signal = max(self._requests.signal, number)
        self._requests.wake()

    def _nudge(self) -> None:
        """Only a signal gets the main thread out of a blocking call."""
        time.sleep(_PATIENCE_SECONDS)
        while True:
            with self._guard:
                if not self._is_open:
                    return
                self._is_nudged = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            time.sleep(0.5)

    def _give_up_reading(self, frame: FrameType | None) -> None:
        frames = [it for it, _ in traceback.walk_stack(frame)]
        # Only inside the read itself, and not in the lines around it.
        reads = (
            it.f_back.f_code in _reading and it.f_code.co_name in _READS
            for it in frames
            if it.f_back
        )
        if not (self._is_open and any(reads)):
            return
        if self._is_alone:
            self._is_open = False  # the save that follows must not be cut short
            raise exception_for(self._requests.signal)
        if not self._has_said:
            self._has_said = True
            _log.warning("The run is to save and end, and all ranks wait for this one's data.")

    def is_impatient(self) -> bool:
        """Whether Ctrl-C has come twice."""
        return self._interrupts > 1
