"""The place in the data just before a read that fails or never returns.

Noting the loader's state before each read would cost a small model more than its step. So it is
noted as often as a hundredth of the time allows, and a resume reads on from there. The global RNG
state is noted before every read that runs the user's code.
"""

import copy
from collections.abc import Callable
from time import perf_counter
from typing import Any

from hookcore._data.feed import Feed
from hookcore._data.random_state import RandomState

_SHARE_OF_TIME = 0.01


class Marks:
    def __init__(self, feed: Feed, random: RandomState, fetch: Callable[[], list[Any]]) -> None:
        self._feed, self._random, self._fetch = feed, random, fetch
        self.forget()

    def forget(self) -> None:
        """The feed has been moved."""
        self.due = self._state_due = 0.0
        """From this time on, the loop must read through `fetch`."""
        self._state: dict[str, Any] | None = None
        self._before: dict[str, Any] | None = None

    def fetch(self) -> list[Any]:
        started = perf_counter()
        if started >= self._state_due:
            self._state = copy.deepcopy(self._feed.state())
            if self._feed.is_open:  # opening may draw an order, and is always noted
                self._state_due = started + (perf_counter() - started) / _SHARE_OF_TIME
        self._before = self._random.get() if self._feed.may_draw else None
        batches = self._fetch()
        self._before = None
        self.due = 0.0 if self._feed.may_draw else self._state_due
        return batches

    def before_the_read(self) -> dict[str, Any] | None:
        """The feed's state. This also puts the global generators back."""
        if self._state is None:
            return None
        if self._before is not None:
            self._random.set(self._before)
        return {**self._state, "skip": self._feed.position - self._state["position"]}
