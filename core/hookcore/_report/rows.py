"""A log's rows as columns."""

import math
from collections.abc import Iterator
from itertools import chain, compress, repeat
from operator import contains, itemgetter
from typing import Any

import numpy as np

from hookcore._folder.logs import Row, is_number

Column = tuple[str, Any, Any]
"""A metric's name, steps and values."""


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
            numbers = list(map(is_number, values))
            steps = steps[numbers]
            values = [math.nan if it is None else it for it in compress(values, numbers)]
        if values:
            yield name, steps, np.fromiter(values, float, len(values))
