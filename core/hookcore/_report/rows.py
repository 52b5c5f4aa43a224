"""The lines of a log as rows, and rows as columns, with no Python code run for each sound one."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, compress, repeat
from operator import contains, itemgetter
from typing import Any

import numpy as np

LARGEST_STEP = 2**53

Row = dict[str, Any]
Column = tuple[str, Any, Any]
"""A metric's name, steps and values."""


def parse(lines: list[str]) -> tuple[list[Row], int]:
    """The rows that have a step, and the number of lines that cannot be read."""
    if (rows := _at_once(lines)) is not None:
        return rows, 0
    rows, unreadable = [], 0
    for line in lines:
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            row = json.loads(line)
            if type(row["step"]) is int and 0 <= row["step"] < LARGEST_STEP:
                rows.append(row)
                continue
        # A last line without its end is still being written.
        unreadable += line.endswith("\n") and not line.isspace()
    return rows, unreadable


def _at_once(lines: list[str]) -> list[Row] | None:
    text = ",".join(lines)
    # Or a torn line could be completed by the next.
    if text.count("}\n,{") == len(lines) - 1 and text.count("{") == len(lines):
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            rows: list[Row] = json.loads(f"[{text}]")
            steps = list(map(itemgetter("step"), rows))
            is_whole = len(rows) == len(lines) and set(map(type, steps)) == {int}
            if is_whole and min(steps) >= 0 and max(steps) < LARGEST_STEP:
                return rows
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
