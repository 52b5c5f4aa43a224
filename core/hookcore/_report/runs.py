"""Runs with their curves."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hookcore import ConfigError
from hookcore._folder import runs
from hookcore._folder.attempts import ATTEMPTS
from hookcore._folder.logs import Row
from hookcore._report.rows import columns
from hookcore._report.series import Series


class Run(runs.Run):
    def _forget_rows(self) -> None:
        super()._forget_rows()
        self.series: defaultdict[str, Series] = defaultdict(Series)

    def _take(self, rows: list[Row]) -> None:
        self.last_step = rows[-1]["step"]
        for name, steps, values in columns(rows):
            self.series[name].extend(steps, values)
            self._latest[name] = float(values[-1])


def read_runs(given: Sequence[Path]) -> list[Run]:
    folders = list(dict.fromkeys(_run_folder(path) for path in given))
    found = list(map(Run, runs.names_of(folders), folders))
    for run in found:
        run.refresh()
    return found


def _run_folder(path: Path) -> Path:
    folder = path.expanduser().resolve()
    if folder.name == "metrics.jsonl" and folder.is_file():
        return folder.parent
    if not folder.is_dir():
        raise ConfigError(f"{path} is not a folder. Name a trainer's work_dir.")
    has_logs = any((folder / it).is_file() for it in ("metrics.jsonl", ATTEMPTS))
    if has_logs or any(folder.glob("*_probe/*/meta.json")):
        return folder
    inner = min(folder.glob("*/metrics.jsonl"), default=None)
    fix = f"Did you mean {path / inner.parent.name}?" if inner else "LogHook writes it during fit."
    raise ConfigError(f"{path} has no metrics.jsonl. {fix}")
