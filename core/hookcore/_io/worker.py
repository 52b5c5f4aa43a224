"""Work on a thread of its own, for a destination that may be slow or away."""

import threading
from collections.abc import Callable
from time import monotonic

_LONGEST_PAUSE, _LONGEST_PAUSE_AT_THE_END = 30.0, 2.0
_LAST_TRIES = 3


class _Abandoned(Exception):
    """Nobody waits for the work any more."""


class RetryingWorker:
    """Calls `work` on a thread after each `ask`, and again until it raises nothing.

    One call serves all the requests before it. Training is never held up, except by `wait` and
    `finish`.

    Args:
        work: Does whatever is left to do, and calls `note_progress` as it goes.
        name: The thread's name.
        first_pause: The seconds before the first retry. They double, up to 30.
        on_failure: Gets each error on the thread, while `fault` is still the one before.
    """

    def __init__(
        self,
        work: Callable[[], None],
        name: str,
        *,
        first_pause: float = 0.25,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        self._work, self._first_pause, self._on_failure = work, first_pause, on_failure
        self._changed = threading.Condition()
        self._asked = self._served = self._failures = 0
        self.is_closed = self._is_finishing = False
        self._progress_at = 0.0
        self.fault: Exception | None = None
        """Why the latest call has failed, if it has."""
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def start(self) -> None:
        """Start the thread. Earlier requests have waited for this."""
        self._thread.start()

    def ask(self) -> None:
        """Have `work` called."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def note_progress(self) -> None:
        """For `work`: it has got further. After `close`, this raises to end it."""
        if self.is_closed:
            raise _Abandoned
        self._progress_at = monotonic()

    def wait(self, seconds: float) -> bool:
        """Wait at most that long, and not at all for work that is failing. True if it is done."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_done() or self.fault is not None, seconds)
            return self._is_done()

    def finish(self, patience: float, *, keeps_trying: bool = True) -> bool:
        """Try again at once, and wait until the work is done, or has made no progress for
        `patience` seconds, or without `keeps_trying` has failed. True if it is done."""
        with self._changed:
            since, failures, self._is_finishing = monotonic(), self._failures, True
            self._changed.notify_all()
            while not (self._is_done() or self.is_closed):
                tries = self._failures - failures
                if tries < _LAST_TRIES:  # work that keeps starting and failing gets no further
                    since = max(since, self._progress_at)
                if monotonic() > since + patience or (tries and not keeps_trying):
                    break
                self._changed.wait(0.05)
            return self._is_done()

    def close(self) -> None:
        """End the thread, without waiting for it."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def _is_done(self) -> bool:
        return self._served == self._asked

    def _serve(self) -> None:
        pause = self._first_pause
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.is_closed or not self._is_done())
                asked = self._asked
            try:
                self.note_progress()
                self._work()
            except Exception as error:  # each destination has errors of its own
                if self.is_closed:
                    return
                self._rest_after(error, pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
                continue
            with self._changed:
                self._served, self.fault, pause = asked, None, self._first_pause
                self._changed.notify_all()

    def _rest_after(self, error: Exception, pause: float) -> None:
        if self._on_failure is not None:
            self._on_failure(error)
        with self._changed:
            self.fault, self._failures = error, self._failures + 1
            self._changed.notify_all()
            was_finishing = self._is_finishing
            self._changed.wait_for(
                lambda: self.is_closed or self._is_finishing != was_finishing,
                min(pause, _LONGEST_PAUSE_AT_THE_END) if was_finishing else pause,
            )
