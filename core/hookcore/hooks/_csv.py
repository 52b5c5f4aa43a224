from __future__ import annotations

import csv
import io
import math
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from hookcore import BaseTrainer, ConfigError, Every
from hookcore.checks import warn
from hookcore.engine import sync
from hookcore.hooks import _log_tail
from hookcore.hooks._logger import LoggerHook, Row, place

_FIRST_COLUMNS = ["step", "epoch"]
# Some spreadsheets also start a cell after a semicolon or a tab, and trim spaces.
_CELL_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"'=+\-@\uff1d\uff0b\uff0d\uff20])")


class CsvLogHook(LoggerHook):
    """Writes metrics as a table with one header, which grows when a new metric appears.

    Args:
        every: How often to report training metrics. Evaluations are always reported.
        path: The file; by default `work_dir/metrics.csv`.
    """

    def __init__(
        self,
        every: int | str | Every | None = 50,
        *,
        path: str | os.PathLike[str] | None = None,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        self.path = place(f"{self.name}'s path", path)
        self._target: Path | None = None
        self._file: BinaryIO | None = None
        self._columns: list[str] = []

    def after_init(self, trainer: BaseTrainer) -> None:
        super().after_init(trainer)
        self._target = self.path or (trainer.work_dir and trainer.work_dir / "metrics.csv")
        if self._target is None:
            warn(f"{self.name} will write nothing: give it a path, or the trainer a work_dir.")

    def open(self, trainer: BaseTrainer, last_step: int | None) -> None:
        path = self._target
        if path is None:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        columns = self._columns = self._header(path)
        header = _line(columns)
        with path.open("a+b") as file:
            is_ours = file.seek(0) == 0 and file.read(len(header)) == header
        if not is_ours:  # it is new, or a spreadsheet has saved it
            self._rewrite(path, columns, _rows(path))
        self._close_file()

        def step_of(line: bytes) -> int | None:
            cells = line.split(b",")
            return int(cells[0]) if len(cells) == len(columns) and cells[0].isdigit() else None

        self._file = _log_tail.open_after(
            path, last_step, step_of, resume_step=trainer.resume_step, header=len(header)
        )
        end = self._file.seek(-1, os.SEEK_END) + 1
        if end == len(header):  # the columns were those of the rows that are gone
            self._rewrite(path, _FIRST_COLUMNS, [])
        elif self._file.read() != b"\n":
            _log_tail.append(self._file, b"\r\n")

    def write(self, trainer: BaseTrainer, step: int, row: Row) -> None:
        if self._target is None or self._file is None:
            return
        cells = {"step": str(step)} | {_heading(name): _number(it) for name, it in row.items()}
        if new := cells.keys() - self._columns:
            columns = [*self._columns, *(it for it in cells if it in new)]
            self._rewrite(self._target, columns, _rows(self._target))
        _log_tail.append(self._file, _line([cells.get(it, "") for it in self._columns]))

    def close(self, trainer: BaseTrainer) -> None:
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _header(self, path: Path) -> list[str]:
        if path.is_dir():
            raise ConfigError(f"{self.name}'s path must name a file, but {path} is a folder.")
        with closing(_table(path)) as table:
            header = next(table, _FIRST_COLUMNS)
        if header[: len(_FIRST_COLUMNS)] != _FIRST_COLUMNS:
            raise ConfigError(
                f"{self.name} will not overwrite {path}, which it did not write: the first "
                "columns are not step and epoch. Move the file, or choose another path."
            )
        return header

    def _rewrite(self, path: Path, columns: list[str], rows: Iterable[list[str]]) -> None:
        """Replace the file at once, so that a reader or a kill never finds half a table."""
        self._close_file()
        draft, blank = path.with_name(f".{path.name}.new"), [""] * len(columns)
        with draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow(columns)
            csv.writer(file).writerows((row + blank)[: len(columns)] for row in rows)
        sync(draft)
        draft.replace(path)
        self._file, self._columns = path.open("ab", buffering=0), columns


def _line(cells: list[str]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue().encode()


def _table(path: Path) -> Generator[list[str], None, None]:
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            yield from csv.reader(file)


def _rows(path: Path) -> Iterator[list[str]]:
    """The rows, without one that a kill has left too short."""
    with closing(_table(path)) as table:
        width = len(next(table, ()))
        for row in table:
            if len(row) == width and row[0].isdecimal():
                yield row


def _heading(name: str) -> str:
    """`name` with a quote wherever a spreadsheet might start a formula. No two become alike."""
    return _CELL_START.sub("'", name.encode(errors="backslashreplace").decode())


def _number(value: float) -> str:
    return "-1e999" if value == -math.inf else repr(value)  # "-inf" would be read as a formula
