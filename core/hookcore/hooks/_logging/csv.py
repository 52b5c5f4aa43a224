from __future__ import annotations

import csv
import io
import math
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

from hookcore import BaseTrainer, ConfigError, Every
from hookcore.hooks._logging import log_tail as _log_tail
from hookcore.hooks._logging.logger import LoggerHook, Row, place
from hookcore.tools import replacing

_FIRST_COLUMNS = ["step", "epoch"]
# Some spreadsheets also start a cell after a semicolon or a tab, and trim spaces.
_CELL_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"'=+\-@\uff1d\uff0b\uff0d\uff20])")


class CsvLogHook(LoggerHook):
    """Writes metrics to a CSV file. Its one header gains a column when a new metric appears.

    Args:
        every: How often to report training metrics. Evaluations are always reported.
        path: The file; by default `work_dir/metrics.csv`.

    Example:
        ```python
        hook = CsvLogHook(every=10)  # writes runs/a/metrics.csv
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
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
        self._table: _Table | None = None
        self._saved_width = 0

    def after_init(self, trainer: BaseTrainer) -> None:
        super().after_init(trainer)
        self._target = self._destination(trainer, "path", "metrics.csv")

    def open(self, trainer: BaseTrainer, last_step: int | None) -> None:
        width, self._saved_width = self._saved_width, 0
        if (path := self._target) is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path = path.resolve() if path.is_symlink() else path  # a new header replaces the file
            header, record = self._header(path), path.with_name(f".{path.name}.run")
            last_step, resume_step = self._claim.take(trainer, path, record, last_step)
            self._table = _Table(path, header)
            self._table.go_back(last_step, resume_step, width)

    def write(self, trainer: BaseTrainer, step: int, row: Row) -> None:
        if self._table is not None:
            cells = {_heading(name): _number(it) for name, it in row.items()}
            self._table.append({"step": str(step), **cells})

    def close(self, trainer: BaseTrainer) -> None:
        table, self._table = self._table, None
        if table is not None:
            table.close()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "columns": len(self._table.columns) if self._table else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._saved_width = state.get("columns", 0)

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


class _Table:
    def __init__(self, path: Path, columns: list[str]) -> None:
        self._path, self.columns = path, columns
        self._file: BinaryIO = path.open("a+b", buffering=0)

    def go_back(self, last_step: int | None, resume_step: int | None, width: int) -> None:
        """Set later rows aside, with the columns beyond `width` that only they had."""
        header = _line(self.columns)
        self._file.seek(0)
        if self._file.read(len(header)) != header:  # it is new, or a spreadsheet has saved it
            self._rewrite(self.columns)
        self.close()
        self._file = _log_tail.open_after(
            self._path, last_step, self._step_of, resume_step=resume_step, header=len(header)
        )
        if self._file.seek(-1, os.SEEK_END) + 1 == len(header):
            self._rewrite(_FIRST_COLUMNS)
        elif 0 < width < len(self.columns) or self._file.read() != b"\n":
            self._rewrite(self.columns[: width or None])

    def _step_of(self, line: bytes) -> int | None:
        cells = line.split(b",")
        return int(cells[0]) if len(cells) == len(self.columns) and cells[0].isdigit() else None

    def append(self, cells: dict[str, str]) -> None:
        if new := cells.keys() - self.columns:
            self._rewrite([*self.columns, *(it for it in cells if it in new)])
        _log_tail.append(self._file, _line([cells.get(it, "") for it in self.columns]))

    def close(self) -> None:
        self._file.close()

    def _rewrite(self, columns: list[str]) -> None:
        """Replace the file at once, so that a reader or a kill never finds half a table."""
        self.close()
        path, blank = self._path, [""] * len(columns)
        with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerow(columns)
            csv.writer(file).writerows((row + blank)[: len(columns)] for row in _rows(path))
        self._file, self.columns = path.open("ab", buffering=0), columns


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
