"""The end of a log whose lines each belong to a step."""

import math
import mmap
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from hookcore.tools import place_aside

_SOUND_LINES = 8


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
    size, sound = file.seek(0, os.SEEK_END), 0
    tail: list[tuple[int, float | None]] = []
    for start, line in _lines_backwards(file, header, size):
        tail.append((start + len(line), step := step_of(line)))
        stays = step is not None and last_step is not None and step <= last_step
        if (sound := sound + 1 if stays else 0) == _SOUND_LINES:  # a few may have wrong steps
            break
    end, highest, follows_later = header, -math.inf, False
    for line_end, step in reversed(tail):
        if step is None:
            continue
        if last_step is None or step > last_step:
            follows_later = True
        elif step > highest or not follows_later:
            end, highest, follows_later = line_end, max(highest, step), False
    is_worth_keeping = any(
        step is not None and line_end > end and (resume_step is None or step > resume_step)
        for line_end, step in tail
    )
    if is_worth_keeping:
        with place_aside(path.parent, path.name, resume_step).open("xb") as aside:
            file.seek(0)
            aside.write(file.read(header))
            file.seek(end)
            shutil.copyfileobj(file, aside)
    file.truncate(end)
    return file


def _lines_backwards(file: BinaryIO, first: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Each with its place. From the end, so that a long log is not read."""
    if end > first:
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ) as content:
            while end > first:
                start = max(first, content.rfind(b"\n", first, end - 1) + 1)
                yield start, content[start:end]
                end = start
