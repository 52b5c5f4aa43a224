"""Files of one JSON object a line."""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

_BLOCK = 1 << 16


def append(file: BinaryIO, fields: dict[str, Any]) -> None:
    """Write one line. JSON has no NaN or infinity, so they become null."""
    try:
        line = json.dumps(fields, allow_nan=False)
    except ValueError:
        line = json.dumps({name: finite_or_none(value) for name, value in fields.items()})
    file.write(line.encode() + b"\n")


def finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def open_after(path: Path, last_step: float) -> BinaryIO:
    """Open `path` to append, without lines after `last_step` or one that a kill has torn."""
    file = path.open("a+b", buffering=0)
    end = start = file.seek(0, os.SEEK_END)
    tail = b""
    while end > 0:  # from the end, so that a long log is not read
        cut = tail.rfind(b"\n", 0, len(tail) - 1) + 1
        if cut == 0 and start > 0:
            size = min(start, _BLOCK)
            start = file.seek(start - size)
            tail = file.read(size) + tail
        elif _belongs(tail[cut:], last_step):
            break
        else:
            end, tail = start + cut, tail[:cut]
    file.truncate(end)
    return file


def _belongs(line: bytes, last_step: float) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= last_step)
    except (ValueError, KeyError, TypeError):
        return False
