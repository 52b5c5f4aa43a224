"""Blocks of a long log as columns of numbers, with no dict made for any row."""

import math
import struct
from contextlib import suppress
from itertools import starmap
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from hookcore._report.rows import LARGEST_STEP, Column, Row

_ABSENT = math.inf  # which JSON cannot spell
_MOST_CELLS_FOR_A_VALUE = 8


class Table:
    """Reads blocks whose lines are all sound and hold only numbers under names that it knows."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._decoder: msgspec.json.Decoder[Any] | None = None

    def read(self, block: bytes) -> tuple[int, list[Column]] | None:
        """The last step and the columns, or None for a block that is not of that kind."""
        if self._decoder is None:
            return None
        try:
            rows = self._decoder.decode_lines(block)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        # To the decoder a line's end is a space, so a torn line could be completed by the next.
        if not rows or len(rows) != np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")):
            return None
        try:
            pack = struct.Struct(f"{1 + len(self._names)}d").pack
            numbers = np.frombuffer(b"".join(starmap(pack, map(astuple, rows))))
        except struct.error:  # there is a null, which NumPy's slower way makes NaN
            numbers = np.array(list(map(astuple, rows)), float)
        steps, *columns = np.ascontiguousarray(numbers.reshape(len(rows), -1).T)
        return rows[-1].step, [
            (name, steps, values) if has.all() else (name, steps[has], values[has])
            for name, values in zip(self._names, columns, strict=True)
            if (has := values != _ABSENT).any()
        ]

    def learn(self, rows: list[Row], names: list[str]) -> None:
        """Expect more rows like these, unless most cells would stay empty."""
        most = _MOST_CELLS_FOR_A_VALUE * sum(map(len, rows)) // len(rows)
        known = list(dict.fromkeys([*self._names, *names]))
        wanted = known if len(known) <= most else names if len(names) <= most else []
        if wanted == self._names:
            return
        self._names, self._decoder = wanted, None
        spelt = {f"_{at}": name for at, name in enumerate(wanted)}
        step = ("step", Annotated[int, msgspec.Meta(ge=0, lt=LARGEST_STEP)])
        fields: list[Any] = [step, *((it, float | None, _ABSENT) for it in spelt)]
        with suppress(ValueError):  # msgspec takes no quote or control character in a name
            kind = msgspec.defstruct(
                "Row", fields, rename=spelt, forbid_unknown_fields=True, gc=False
            )
            self._decoder = msgspec.json.Decoder(kind)
