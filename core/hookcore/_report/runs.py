"""Reading runs' folders, which a trainer may be writing at that moment."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from hookcore import ConfigError
from hookcore._contracts.config import RUN_CONFIG, stored_config
from hookcore._report.rows import LARGEST_STEP, Row, blocks, columns
from hookcore._report.series import Series


class Event(NamedTuple):
    kind: str
    step: int
    from_step: int
    """For a rollback, the step that the run had reached; otherwise `step`."""


@dataclass
class Run:
    name: str
    folder: Path
    series: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    events: list[Event] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    last_step: int = 0
    unreadable_lines: int = 0

    def events_of(self, kind: str) -> list[Event]:
        return [event for event in self.events if event.kind == kind]


def read_runs(given: Sequence[Path]) -> list[Run]:
    folders = list(dict.fromkeys(_run_folder(path) for path in given))
    runs = [Run(name, folder) for name, folder in zip(_names(folders), folders, strict=True)]
    for run in runs:
        for rows in _rows(run, "metrics.jsonl"):
            run.last_step = rows[-1]["step"]
            for name, steps, values in columns(rows):
                run.series[name].extend(steps, values)
        _read_events(run)
        run.config = stored_config(run.folder / RUN_CONFIG) or {}
    return runs


def _run_folder(path: Path) -> Path:
    folder = path.expanduser().resolve()
    if folder.name == "metrics.jsonl" and folder.is_file():
        return folder.parent
    if not folder.is_dir():
        raise ConfigError(f"{path} is not a folder. Name a trainer's work_dir.")
    if (folder / "metrics.jsonl").is_file() or any(folder.glob("*_probe/*/meta.json")):
        return folder
    inner = min(folder.glob("*/metrics.jsonl"), default=None)
    fix = f"Did you mean {path / inner.parent.name}?" if inner else "LogHook writes it during fit."
    raise ConfigError(f"{path} has no metrics.jsonl. {fix}")


def _names(folders: list[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    names = [folder.name for folder in folders]
    for depth in range(2, max(len(folder.parts) for folder in folders) + 1):
        uses = Counter(names)
        names = [
            name if uses[name] == 1 else Path(*folder.parts[-depth:]).as_posix()
            for name, folder in zip(names, folders, strict=True)
        ]
    return names


def _rows(run: Run, name: str) -> Iterator[list[Row]]:
    for rows, unreadable in blocks(run.folder / name):
        run.unreadable_lines += unreadable
        if rows:
            yield rows


def _read_events(run: Run) -> None:
    for row in chain.from_iterable(_rows(run, "events.jsonl")):
        kind, step, reached = row.get("event"), row["step"], row.get("from_step")
        if kind in ("resume", "rollback"):  # later checkpoints are no longer part of the run
            run.events = [it for it in run.events if it.kind != "checkpoint" or it.step <= step]
        if kind in ("checkpoint", "resume", "rollback"):
            is_step = type(reached) is int and step <= reached < LARGEST_STEP
            run.events.append(Event(kind, step, reached if is_step else step))  # type: ignore[arg-type]
    saves = dict.fromkeys(run.events_of("checkpoint"))  # a step may have been saved more than once
    run.events = [it for it in run.events if it.kind != "checkpoint"] + list(saves)
