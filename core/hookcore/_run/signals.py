"""Turning SIGTERM and Ctrl-C into requests that the loop serves at a boundary."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hookcore._contracts.errors import Preempted


def exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Preempted()


class Signals:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.received = 0
        self.wake = wake
        """Makes the loop serve a boundary after this iteration."""
        self._interrupts = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Only the main thread can handle signals; on another this does nothing."""
        self._process = os.getpid()
        self._earlier: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                # None is a handler from outside Python, which could not be put back.
                if signal.getsignal(number) is not None:
                    self._earlier[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for earlier in self._earlier.items():
                signal.signal(*earlier)
        if self.received:  # too late for the last boundary, but not to be swallowed
            raise exception_for(self.received)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # a forked child, which pools stop with SIGTERM
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        self._interrupts += number == signal.SIGINT
        if self.is_impatient():
            raise KeyboardInterrupt
        self.received = max(self.received, number)
        self.wake()

    def is_impatient(self) -> bool:
        """Whether Ctrl-C has come twice."""
        return self._interrupts > 1
