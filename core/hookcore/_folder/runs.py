"""All that a run's folder says, for `inspect`, `diff` and the report."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from hookcore._checkpoint.live import status_of
from hookcore._checkpoint.store import store_at
from hookcore._contracts.config import RUN_CONFIG, stored_config
from hookcore._contracts.secrets import without_secrets
from hookcore._folder.attempts import ATTEMPTS, Attempt, attempts_in
from hookcore._folder.logs import LARGEST_STEP, Log, Row, is_number


class Event(NamedTuple):
    kind: str
    step: int
    from_step: int
    """For a rollback, the step that the run had reached; otherwise `step`."""


class Run:
    """`refresh` reads it, and after the first time only what is new."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.live: dict[str, Any] | None = None
        self.attempts: list[Attempt] = []
        self.config: dict[str, Any] = {}
        self._forget_rows()
        self._forget_events()

    def _forget_rows(self) -> None:
        self.log, self.last_step = Log(self.folder / "metrics.jsonl"), 0
        self._latest: dict[str, float | None] = {}

    def _forget_events(self) -> None:
        self._event_log, self._events = Log(self.folder / "events.jsonl"), dict[Any, Event]()

    def _take(self, rows: list[Row]) -> None:
        self.last_step = rows[-1]["step"]
        latest: Row = {}
        for row in rows:
            latest |= row
        self._latest |= {k: it for k, it in latest.items() if k != "step" and is_number(it)}

    def refresh(self) -> None:
        self.live = status_of(self.folder)
        self.attempts = attempts_in(self.folder, is_alive=self.live is not None)
        if self.log.has_gone_back():
            self._forget_rows()
        for rows in self.log.new_rows():
            self._take(rows)
        if self._event_log.has_gone_back():
            self._forget_events()
        for row in chain.from_iterable(self._event_log.new_rows()):
            self._take_event(row)
        self.config = config_of(self.folder)
        self._catch_up_with_kills()

    def _catch_up_with_kills(self) -> None:
        """An attempt's record is up to a second older than its end, and other files know more."""
        for attempt, following in pairwise(self.attempts):
            if attempt.status == "killed":
                attempt.step = max(attempt.step, following.first_step)
        if (last := self.latest_attempt) and last.status == "killed":
            if self.last_step > last.step:
                if last.epoch < (epoch := self._latest.get("epoch") or 0) < LARGEST_STEP:
                    last.epoch = int(epoch)
                last.metrics = {k: self._latest.get(k, it) for k, it in last.metrics.items()}
            last.step = max([last.step, self.last_step, *store_at(self.folder).steps()])

    def _take_event(self, row: Row) -> None:
        kind, step, reached = row.get("event"), row["step"], row.get("from_step")
        if kind == "checkpoint":  # a step may have been saved more than once
            self._events[step] = Event(kind, step, step)
        elif kind in ("resume", "rollback"):  # later checkpoints are no longer part of the run
            self._events = {k: it for k, it in self._events.items() if k != it.step or k <= step}
            is_step = type(reached) is int and step <= reached < LARGEST_STEP
            self._events[object()] = Event(kind, step, row["from_step"] if is_step else step)

    @property
    def events(self) -> list[Event]:
        return sorted(self._events.values(), key=lambda it: it.kind == "checkpoint")

    def events_of(self, kind: str) -> list[Event]:
        return [event for event in self._events.values() if event.kind == kind]

    @property
    def unreadable_lines(self) -> int:
        return self.log.unreadable_lines + self._event_log.unreadable_lines

    @property
    def latest_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def status(self) -> str | None:
        """None for the folder of an earlier release."""
        if self.live is not None:
            return "running"
        return self.attempts[-1].status if self.attempts else None

    @property
    def step(self) -> int:
        """How many steps are completed."""
        if self.live is not None:
            return int(self.live["step"])
        if (attempt := self.latest_attempt) is None:
            return max([self.last_step, *store_at(self.folder).steps()])
        # A loss that is not finite shows only when it is read, some steps later.
        return min(attempt.step, attempt.error.step) if attempt.error else attempt.step

    @property
    def metrics(self) -> dict[str, float | None]:
        """The latest value of each. A run that has not ended well knows later ones than its log."""
        logged = {name: it for name, it in self._latest.items() if name != "epoch"}
        known = self.attempts[-1].metrics if self.attempts else {}
        return logged | known if self.status in ("running", "killed") else known | logged

    @property
    def time(self) -> dict[str, float] | None:
        return self.attempts[-1].time if self.attempts else None

    @property
    def goodput(self) -> float | None:
        """The share of the time in which it has made progress."""
        return (
            self.time["train"] / total if self.time and (total := sum(self.time.values())) else None
        )


def folder_meant(path: Path) -> Path:
    """The run's own folder, also for its log or its folder of checkpoints."""
    path = Path(os.path.expanduser(path)).resolve()  # Path's own raises for a name such as ~old
    is_log = path.name == "metrics.jsonl" and path.is_file()
    is_store = path.name == "checkpoints" and (path.parent / ATTEMPTS).is_file()
    return path.parent if is_log or is_store else path


def config_of(folder: Path) -> dict[str, Any]:
    if (config := stored_config(folder / RUN_CONFIG)) is None:
        config = next(reversed(store_at(folder).manifests().values()), {}).get("config") or {}
    return dict(without_secrets(config))


def names_of(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    names = [folder.name for folder in folders]
    for depth in range(2, max(len(folder.parts) for folder in folders) + 1):
        uses = Counter(names)
        names = [
            name if uses[name] == 1 else Path(*folder.parts[-depth:]).as_posix()
            for name, folder in zip(names, folders, strict=True)
        ]
    return names
