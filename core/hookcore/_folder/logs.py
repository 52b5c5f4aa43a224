"""Files of one JSON object a line, each of which has a step."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

LARGEST_STEP = 2**53
_BYTES_AT_ONCE = 2**22

Row = dict[str, Any]


class Log:
    """Each call of `new_rows` reads only what has been added since the one before."""

    def __init__(self, path: Path) -> None:
        self.path, self._offset, self._last_line = path, 0, b""
        self.unreadable_lines = 0

    def skip_to_the_last_block(self) -> None:
        if self.path.is_file() and (start := self.path.stat().st_size - _BYTES_AT_ONCE) > 0:
            with self.path.open("rb") as file:
                self._offset = file.seek(start) + len(file.readline())

    def has_gone_back(self) -> bool:
        """Whether what was read is no longer there, as after a resume or a restart."""
        if not self._last_line:
            return False
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset - len(self._last_line))
                return file.read(len(self._last_line)) != self._last_line
        except FileNotFoundError:
            return True

    def new_rows(self) -> Iterator[list[Row]]:
        """A few megabytes at a time."""
        if not self.path.is_file():
            return
        from msgspec import json as quick_json

        decode = quick_json.Decoder().decode
        with self.path.open("rb") as file:
            file.seek(self._offset)
            while lines := file.readlines(_BYTES_AT_ONCE):
                rows = [_row(it, decode) for it in lines]
                if is_torn := rows[-1] is None and not lines[-1].endswith(b"\n"):
                    del lines[-1], rows[-1]  # it is still being written
                self._offset += sum(map(len, lines))
                self._last_line = lines[-1] if lines else self._last_line
                pairs = zip(lines, rows, strict=True)
                self.unreadable_lines += sum(not it.isspace() for it, row in pairs if row is None)
                if found := list(filter(None, rows)):
                    yield found
                if is_torn:
                    return


def rows_of(path: Path) -> Iterator[Row]:
    """Without lines that cannot be read, such as one that a kill has torn."""
    return chain.from_iterable(Log(path).new_rows())


def is_number(value: Any) -> bool:
    """Null stands for one that is not finite."""
    return value is None or type(value) is float or (type(value) is int and abs(value) < 1e308)


def _row(line: bytes, decode: Any) -> Row | None:
    try:
        try:
            row: Row = decode(line)
        except ValueError:  # Python's own takes NaN, and any size
            row = json.loads(line.decode("utf-8-sig", "replace"))
        return row if type(row["step"]) is int and 0 <= row["step"] < LARGEST_STEP else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
