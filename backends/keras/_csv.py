"""Keras' `CSVLogger` empties its file when `fit` begins, which a resumed run must not."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from hookcore.backends.keras._backend import replaced


class CsvFiles:
    """They are appended to, and cut once it is known at which epoch the run goes on."""

    def __init__(self) -> None:
        self._uncut: list[Any] = []

    @contextmanager
    def kept(self, callbacks: list[Any]) -> Iterator[None]:
        """Surrounds `on_train_begin`."""
        loggers = (it for it in callbacks if isinstance(it, keras.callbacks.CSVLogger))
        self._uncut = [it for it in loggers if not it.append and os.path.isfile(it.filename)]
        of_loggers = [(it, "append", True) for it in self._uncut]
        of_loggers += [(it, "append_header", True) for it in self._uncut]
        with replaced(of_loggers):
            yield

    def cut_to(self, epochs: range) -> None:
        """Before a call's first row, leave only the rows of these epochs."""
        while self._uncut:
            logger = self._uncut.pop()
            lines = Path(logger.filename).read_bytes().splitlines(keepends=True)
            firsts = [it.partition(logger.sep.encode())[0] for it in lines[1:]]
            is_own = [it.isdigit() and int(it) in epochs for it in firsts]
            count = [*is_own, False].index(False)
            logger.csv_file.truncate(sum(map(len, lines[: count + 1])) if count else 0)
            logger.append_header = not count
            if count:
                logger.keys = next(csv.reader([lines[0].decode()], delimiter=logger.sep))[1:]
