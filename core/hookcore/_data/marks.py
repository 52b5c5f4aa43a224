"""The place in the data just before a read that fails or never returns.

Noting it before each read would cost a small model more than its step. So the loader's state is
noted as often as a hundredth of the time allows, and a resume reads on from there.
"""

import copy
import pickle
from collections.abc import Callable
from time import perf_counter
from typing import Any

from hookcore._data.feed import Feed
from hookcore._data.random_state import RandomState

_SHARE_OF_TIME = 0.01
_FIRST_READS = 8


class Marks:
    def __init__(self, feed: Feed, random: RandomState, fetch: Callable[[], list[Any]]) -> None:
        self._feed, self._random, self._fetch = feed, random, fetch
        self._reads, self._draws = 0, False
        self.forget()

    def forget(self) -> None:
        """The feed has been moved."""
        self.due = self._state_due = 0.0
        """From this time on, the loop must read through `fetch`."""
        self._state: dict[str, Any] | None = None
        self._before: dict[str, Any] | None = None

    def fetch(self) -> list[Any]:
        started, is_open = perf_counter(), self._feed.is_open
        if started >= self._state_due:
            self._state = copy.deepcopy(self._feed.state())
        self._before = before = self._random.get()
        cost = perf_counter() - started
        if started >= self._state_due and is_open:
            self._state_due = started + cost / _SHARE_OF_TIME
        batches = self._fetch()
        self._before = None
        if is_open and not self._draws:  # opening may draw an order, and is always noted
            self._reads += 1
            self._draws = pickle.dumps(before) != pickle.dumps(self._random.get())
        # Data that draws from the global generators needs their state before every read.
        self.due = 0.0 if self._draws or self._reads < _FIRST_READS else self._state_due
        return batches

    def before_the_read(self) -> dict[str, Any] | None:
        """The feed's state. This also puts the global generators back."""
        if self._state is None:
            return None
        if self._before is not None:
            self._random.set(self._before)
        return {**self._state, "skip": self._feed.position - self._state["position"]}
