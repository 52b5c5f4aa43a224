"""Passing over the iterations in which no hook is due.

A class that defines `after_train_iter` may define `__hookcore_due__(step)` beside it: the next step
after `step` at which that method does anything. It is asked again after every stage that is not
within an iteration, and when an interval or a limit is replaced.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

_all: weakref.WeakSet[Idle] = weakref.WeakSet()
_lock = threading.RLock()  # trainers may be built on several threads


class Idle:
    __slots__ = ("__weakref__", "asked", "until")

    def __init__(self) -> None:
        self.until: float = 0
        """Before this step, `after_train_iter` has nothing to do."""
        self.asked: list[Callable[[int], float]] | None = None
        """None if a hook wants every iteration."""

    def follow(self, hooks: Sequence[Any] | None) -> None:
        with _lock:
            _all.add(self)
        can_tell = hooks is not None and all(map(_can_tell, hooks))
        self.asked = [it.__hookcore_due__ for it in hooks or ()] if can_tell else None
        self.until = 0

    def plan(self, step: int, limit: float) -> None:
        self.until = min([limit, *(due(step) for due in self.asked or ())])


def wake_all() -> None:
    """An interval knows neither its hook nor that hook's trainer."""
    with _lock:
        for idle in list(_all):
            idle.until = 0


def _can_tell(hook: Any) -> bool:
    """A subclass's own `after_train_iter` is not covered by its base's answer."""
    owners = (vars(it) for it in (hook, *type(hook).__mro__))
    return "__hookcore_due__" in next(it for it in owners if "after_train_iter" in it)
