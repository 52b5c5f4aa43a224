"""Sending to a tracker on a thread, so that its trouble never holds up a step."""

import random
import sys
import types
from collections import deque
from collections.abc import Callable

from hookcore.tools import RetryingWorker

_SECONDS_BEFORE_RETRY = 30.0
_MOST_WAITING = 100_000
_CLIENTS = ("mlflow", "wandb", "urllib3", "databricks")


class Courier:
    """Does jobs in order. One that fails stays first in line, and is tried again."""

    def __init__(self, after_each_round: Callable[[], None]) -> None:
        self._after_each_round = after_each_round
        self._jobs: deque[Callable[[], None]] = deque()
        self._modules_seen = self._dropped = 0
        self._worker = RetryingWorker(
            self._round, "hookcore-tracker", first_pause=_SECONDS_BEFORE_RETRY
        )
        self._worker.start()

    @property
    def fault(self) -> Exception | None:
        """Why the first job cannot be done."""
        return self._worker.fault

    def add(self, job: Callable[[], None]) -> None:
        if len(self._jobs) >= _MOST_WAITING:
            self._dropped += 1
        else:
            self._jobs.append(job)
            self._worker.ask()

    def catch_up(self, patience: float, *, tries_again: bool) -> bool:
        """Wait until all is done, a job fails, or none is done for `patience` seconds."""
        worker = self._worker
        return worker.finish(patience, keeps_trying=False) if tries_again else worker.wait(patience)

    def close(self) -> int:
        """Return how many jobs have not been done."""
        self._worker.close()
        return len(self._jobs) + self._dropped

    def _round(self) -> None:
        try:
            for _ in range(len(self._jobs)):
                self._keep_clients_off_the_global_generator()
                self._jobs[0]()
                self._jobs.popleft()
                self._worker.note_progress()
        finally:
            if not self._worker.is_closed:
                self._after_each_round()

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
