"""Iterations that wait to be run as one call, and whatever makes them run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

BEFORE_UPDATE = "a hook has before_update"


class Waiting(Protocol):
    """Iterations that one compiled loop can run."""

    def is_full(self) -> bool: ...

    def run(self) -> int:
        """Return how many they were."""

    def blend_later(self, average: Any, decay: float) -> bool:
        """Whether the call will move `average` after the latest iteration."""


class Queue:
    """A trainer has one, so that the updates of all its optimizers keep their order."""

    def __init__(self, size: int, running_hook: Callable[[], str | None]) -> None:
        self.size, self._running_hook = size, running_hook
        self.waiting: Waiting | None = None
        self._calls: Counter[str] = Counter()
        self._iterations: Counter[str] = Counter()

    def run(self, why: str | None = None) -> None:
        if (waiting := self.waiting) is not None:
            self.waiting = None  # first, since running reads what is `AfterQueue`
            why = "the queue was full" if waiting.is_full() else why or self._asker()
            self.count(why, waiting.run())

    def _asker(self) -> str:
        hook = self._running_hook()
        return f"{hook} needed a result" if hook else "the trainer or a step_fn needed a result"

    def count(self, why: str, iterations: int = 1) -> None:
        self._calls[why] += 1
        self._iterations[why] += iterations

    def describe(self, before_update: list[str]) -> str:
        """`before_update` names the hooks that have that stage."""
        who = {BEFORE_UPDATE: f" ({', '.join(before_update)})"}
        calls, iterations = self._calls.total(), self._iterations.total()
        lines = [f"fuse={self.size}: {iterations} iterations in {calls} calls"]
        lines += [
            f"  {count:9d} calls of {self._iterations[why] / count:.1f} iterations: {why}"
            + who.get(why, "")
            for why, count in self._calls.most_common()
        ]
        return "\n".join(lines)


class AfterQueue:
    """An attribute that iterations change. Any use of it runs its owner's `queue` first, so that
    no reader has to know of the queue."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None:
            return self
        owner.queue.run()
        return vars(owner)[self._name]

    def __set__(self, owner: Any, value: Any) -> None:
        owner.queue.run()
        vars(owner)[self._name] = value
