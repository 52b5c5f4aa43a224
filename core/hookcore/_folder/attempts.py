"""Each call of `fit` in a folder, and how it ended."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from hookcore._folder.logs import rows_of

ATTEMPTS, ERRORS = "attempts.jsonl", "errors.jsonl"
TIME_PARTS = ("start", "train", "data", "evaluation", "checkpoint", "lost")

T = TypeVar("T")


@dataclass
class Error:
    attempt: str
    step: int
    rank: int
    type: str
    message: str
    replay: str | None


@dataclass
class SlowestRank:
    rank: int
    seconds: float


@dataclass
class Attempt:
    attempt: str
    status: Literal["running", "finished", "paused", "failed", "killed"]
    reason: str | None
    first_step: int
    step: int
    epoch: int
    total_steps: int | None
    began: float
    ended: float
    time: dict[str, float]
    """Seconds by part, over this attempt and those before it."""
    slowest_rank: SlowestRank | None
    metrics: dict[str, float | None]
    error: Error | None = None

    def __post_init__(self) -> None:
        numbers = (self.began, self.ended, *self.time.values())
        is_sound = all(math.isfinite(it) and -1 < it < 1e11 for it in numbers)
        if tuple(self.time) != TIME_PARTS or not is_sound:
            raise ValueError


def attempts_in(folder: Path, *, is_alive: bool = False) -> list[Attempt]:
    """Without those whose line is damaged. Earlier releases have recorded none."""
    attempts = list(_records(folder / ATTEMPTS, Attempt))
    errors = {it.attempt: it for it in reversed(list(_records(folder / ERRORS, Error)))}
    for it in attempts:
        it.error = errors.get(it.attempt)
        if it.status == "running" and not (is_alive and it is attempts[-1]):
            # A launcher kills all ranks once one has failed.
            it.status = "failed" if it.error else "killed"
    return attempts


def _records(path: Path, kind: type[T]) -> Iterator[T]:
    for row in rows_of(path):
        import msgspec

        with suppress(msgspec.ValidationError):
            yield msgspec.convert(row, kind)
