"""Sending to a tracker on a thread, so that its trouble never holds up a step."""

import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable
from time import monotonic

_SECONDS_BEFORE_RETRY = 30.0
_MOST_WAITING = 100_000
_CLIENTS = ("mlflow", "wandb", "urllib3", "databricks")


class Courier:
    """Does jobs in order. One that fails stays first in line, and is tried again."""

    def __init__(self, after_each_round: Callable[[], None]) -> None:
        self._after_each_round = after_each_round
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._is_closed = self._is_hurried = self._is_busy = False
        self._headway_at = 0.0
        self._failures = self._modules_seen = 0
        self.fault: Exception | None = None
        """Why the first job cannot be done."""
        self.dropped = 0
        threading.Thread(target=self._serve, name="hookcore-tracker", daemon=True).start()

    def add(self, job: Callable[[], None]) -> None:
        with self._changed:
            if len(self._jobs) >= _MOST_WAITING:
                self.dropped += 1
                return
            self._jobs.append(job)
            self._changed.notify_all()

    def catch_up(self, patience: float, *, tries_again: bool) -> bool:
        """Wait until all is done, a job fails, or none is done for `patience` seconds."""
        with self._changed:
            if self.fault is not None and not tries_again:
                return False
            started, failures, self._is_hurried = monotonic(), self._failures, True
            self._changed.notify_all()
            while (self._jobs or self._is_busy) and self._failures == failures:
                since = max(started, self._headway_at) if tries_again else started
                if monotonic() > since + patience:
                    break
                self._changed.wait(0.05)
            self._is_hurried = False
            return not self._jobs

    def close(self) -> int:
        """Return how many jobs have not been done."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            return len(self._jobs) + self.dropped

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_closed)
                if self._is_closed:
                    return
                self._is_busy = True
            fault = self._round()
            with self._changed:
                self.fault, self._is_busy, self._is_hurried = fault, False, False
                self._failures += fault is not None
                self._changed.notify_all()
                if fault is not None:
                    self._changed.wait_for(
                        lambda: self._is_hurried or self._is_closed, _SECONDS_BEFORE_RETRY
                    )

    def _round(self) -> Exception | None:
        try:
            try:
                for _ in range(len(self._jobs)):
                    if self._is_closed:
                        break
                    self._keep_clients_off_the_global_generator()
                    self._jobs[0]()
                    self._jobs.popleft()
                    self._headway_at = monotonic()
            finally:
                if not self._is_closed:
                    self._after_each_round()
        except Exception as error:  # each client has errors of its own
            return error
        return None

    def _keep_clients_off_the_global_generator(self) -> None:
        """They draw their pauses from it, and from this thread that would change the training."""
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            for name, module in sys.modules.copy().items():
                if (
                    name.startswith(_CLIENTS)
                    and getattr(module, "__dict__", {}).get("random") is random
                ):
                    vars(module)["random"] = _OWN_RANDOM


class _OwnRandom(types.ModuleType):
    _generator = random.Random()

    def __getattr__(self, name: str) -> object:
        return getattr(self._generator if hasattr(self._generator, name) else random, name)


_OWN_RANDOM = _OwnRandom("random")
