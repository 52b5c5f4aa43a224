"""Who draws from which random generator, while the data is read beside training.

A generator does not tell which thread has moved it. So some reads are made while training waits:
what moves during those is the data's, and what moves between two reads is training's.
"""

from __future__ import annotations

import pickle
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Engine
from hookcore._data.generators import Generators
from hookcore._data.parts import parts_of
from hookcore._data.random_state import digests_of_generators

_FIRST_READS = 3
_SPOT_CHECK = 64
_FIRST_INQUIRY = 4


class Draws:
    def __init__(self, data: Any, engine: Engine) -> None:
        self._random, self._own = engine.random, Generators(parts_of(data), engine)
        self._kind = type(data).__name__
        self._shared = {
            "python": "Python's global generator",
            "numpy": "NumPy's global generator",
            "framework": f"{engine.name}'s global generator",
        }
        self._of_data: set[str] = set()
        self._of_training: set[str] = set()
        self._reads, self._watched_until, self._inquiry = 0, _FIRST_READS, _FIRST_INQUIRY
        self._last: dict[str, object] | None = None
        self.refusal: ConfigError | None = None

    @property
    def is_unseen(self) -> bool:
        """Whether too little has been read for training to begin. A stream's first batch is read
        when it is opened, where it may draw its order."""
        return self._reads == 1

    @property
    def must_watch(self) -> bool:
        """Whether training must wait while the next batch is read."""
        is_due = self._reads < self._watched_until or self._reads % _SPOT_CHECK == 0
        return is_due or self.refusal is not None

    def pause(self) -> None:
        """Reading stops at an epoch's end, and draws from then on keep their order anyway."""
        self._last = None

    def before_read(self) -> None:
        self._of_training |= self._moved()

    def after_read(self, *, was_watched: bool) -> None:
        moved = self._moved()
        self._reads += 1
        if was_watched:
            self._of_data |= moved
        elif moved - self._of_data - self._of_training:  # ever longer, until someone is seen
            self._watched_until, self._inquiry = self._reads + self._inquiry, 2 * self._inquiry
        if both := self._of_data & (self._of_training | self._shared.keys()):
            name = min(both)
            what = self._shared.get(name, f"a generator ({name.partition('.')[2]})")
            self.refusal = ConfigError(
                f"prefetch cannot read this {self._kind} ahead: it draws from {what}, which "
                "training shares, so the random numbers would depend on the timing of two "
                "threads. Give the data a random generator of its own, or worker processes; or "
                "leave out prefetch."
            )

    def _moved(self) -> set[str]:
        now: dict[str, object] = {name: pickle.dumps(it) for name, it in self._own.get().items()}
        now.update(zip(self._shared, digests_of_generators(self._random), strict=True))
        before, self._last = self._last or now, now
        return {name for name in now if now[name] != before[name]}
