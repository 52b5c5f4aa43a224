"""Runs with their curves."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hookcore import ConfigError
from hookcore._folder import runs
from hookcore._folder.attempts import ATTEMPTS
from hookcore._folder.logs import Row
from hookcore._folder.words import passed_over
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
    """`runs/*` may also match an earlier report, a script or a job that has not yet begun."""
    meant = {runs.folder_meant(it): it for it in given}
    folders = list(filter(_holds_a_run, meant))
    others = {folder: path for folder, path in meant.items() if folder not in folders}
    for folder, path in others.items():
        if not (folders and folder.exists()):
            raise _no_run_in(folder, path)
    if others:
        print(passed_over(others.values()), file=sys.stderr)
    found = list(map(Run, runs.names_of(folders), folders))
    for run in found:
        run.refresh()
    return found


def _holds_a_run(folder: Path) -> bool:
    has_logs = any((folder / it).is_file() for it in ("metrics.jsonl", ATTEMPTS))
    return has_logs or any(folder.glob("*_probe/*/meta.json"))


def _no_run_in(folder: Path, path: Path) -> ConfigError:
    if not folder.is_dir():
        return ConfigError(f"{path} is not a folder. Name a trainer's work_dir.")
    inner = min(folder.glob("*/metrics.jsonl"), default=None)
    fix = f"Did you mean {path / inner.parent.name}?" if inner else "LogHook writes it during fit."
    return ConfigError(f"{path} has no metrics.jsonl. {fix}")
