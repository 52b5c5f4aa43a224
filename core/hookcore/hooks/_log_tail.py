"""The end of a log whose lines each belong to a step."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from hookcore.engine import place_aside

_BLOCK = 1 << 16


def append(file: BinaryIO, line: bytes) -> None:
    """Write all of `line` to an unbuffered file, or raise and leave none of it."""
    written = 0
    try:
        while written < len(line):
            written += file.write(line[written:])
    except OSError:
        file.truncate(file.seek(0, os.SEEK_END) - written)
        raise


def open_after(
    path: Path,
    last_step: float | None,
    step_of: Callable[[bytes], float | None],
    *,
    resume_step: int | None = None,
    header: int = 0,
) -> BinaryIO:
    """Open `path` to append. The lines after `last_step`, or with None all, are set aside.

    `step_of` gives None for a line that a kill has torn. The first `header` bytes stay. Lines up
    to `resume_step` are about to be written again, so those alone are not worth a file.
    """
    file = path.open("a+b", buffering=0)
    end = start = file.seek(0, os.SEEK_END)
    tail, is_worth_keeping = b"", False
    while end > header:  # from the end, so that a long log is not read
        cut = tail.rfind(b"\n", 0, len(tail) - 1) + 1
        if cut == 0 and start > header:
            size = min(start - header, _BLOCK)
            start = file.seek(start - size)
            tail = file.read(size) + tail
            continue
        if (step := step_of(tail[cut:])) is not None:
            if last_step is not None and step <= last_step:
                break
            is_worth_keeping |= resume_step is None or step > resume_step
        end, tail = start + cut, tail[:cut]
    if is_worth_keeping:
        with place_aside(path.parent, path.name, resume_step).open("xb") as aside:
            file.seek(0)
            aside.write(file.read(header))
            file.seek(end)
            shutil.copyfileobj(file, aside)
    file.truncate(end)
    return file
