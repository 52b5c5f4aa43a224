"""The lines of a log as rows, and rows as columns."""

import json
import math
from collections.abc import Iterator
from itertools import chain, compress, repeat
from operator import contains, itemgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

LARGEST_STEP = 2**53
_BYTES_AT_ONCE = 2**22
_decode = msgspec.json.Decoder().decode

Row = dict[str, Any]
Column = tuple[str, Any, Any]
"""A metric's name, steps and values."""


def blocks(path: Path) -> Iterator[tuple[list[Row], int]]:
    """A few megabytes at a time: the rows that have a step, and how many lines are unreadable."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        while lines := file.readlines(_BYTES_AT_ONCE):
            found = list(map(_row, lines))
            # A last line without its end is still being written.
            torn = [line for line, row in zip(lines, found, strict=True) if row is None]
            yield (
                list(filter(None, found)),
                sum(it.endswith(b"\n") and not it.isspace() for it in torn),
            )


def _row(line: bytes) -> Row | None:
    try:
        try:
            row: Row = _decode(line)
        except (msgspec.DecodeError, UnicodeError):  # Python's own takes NaN, and any size
            row = json.loads(line.decode("utf-8-sig", "replace"))
        return row if type(row["step"]) is int and 0 <= row["step"] < LARGEST_STEP else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def columns(rows: list[Row]) -> Iterator[Column]:
    """Null is NaN, and what is no number is left out."""
    all_steps = np.fromiter(map(itemgetter("step"), rows), float, len(rows))
    names = set().union(*rows)
    is_first_whole = len(names) == len(rows[0])
    for name in rows[0] if is_first_whole else dict.fromkeys(chain.from_iterable(rows)):
        if name == "step":
            continue
        try:
            steps, values = all_steps, list(map(itemgetter(name), rows))
        except KeyError:
            has = list(map(contains, rows, repeat(name)))
            steps, values = all_steps[has], list(map(itemgetter(name), compress(rows, has)))
        kinds = set(map(type, values))
        if kinds != {float} and not (kinds == {int} and max(map(abs, values)) < 1e308):
            numbers = list(map(_is_number, values))
            steps = steps[numbers]
            values = [math.nan if it is None else it for it in compress(values, numbers)]
        if values:
            yield name, steps, np.fromiter(values, float, len(values))


def _is_number(value: Any) -> bool:
    return value is None or type(value) is float or (type(value) is int and abs(value) < 1e308)
