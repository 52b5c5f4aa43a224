"""The end of a log whose lines, or records, each belong to a step."""

import mmap
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from hookcore.tools import cut_log

_SOUND_LINES = 8

T = TypeVar("T")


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

    `step_of` gives None for a line that a kill has torn. The rest is as for `cut_log`.
    """
    file = path.open("a+b", buffering=0)
    size, sound = file.seek(0, os.SEEK_END), 0
    tail: list[tuple[int, float]] = []
    for start, line in _lines_backwards(file, header, size):
        if (step := step_of(line)) is not None:
            tail.append((start + len(line), step))
        stays = step is not None and last_step is not None and step <= last_step
        if (sound := sound + 1 if stays else 0) == _SOUND_LINES:  # a few may have wrong steps
            break
    cut_log(path, reversed(tail), last_step, resume_step, header=header)
    return file


def _lines_backwards(file: BinaryIO, first: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Each with its place. From the end, so that a long log is not read."""
    if end > first:
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ) as content:
            while end > first:
                start = max(first, content.rfind(b"\n", first, end - 1) + 1)
                yield start, content[start:end]
                end = start


def records(
    path: Path, parse: Callable[[bytes], T], header: struct.Struct, footer: int = 0
) -> Iterator[tuple[int, T]]:
    """Each with where it ends, up to one that a kill or a power cut has torn.

    A record is a `header` that starts with its length, a protobuf message, and `footer` bytes.
    """
    size, end = path.stat().st_size, 0
    with path.open("rb") as file:
        while len(head := file.read(header.size)) == header.size:
            length = header.unpack(head)[0]
            end += header.size + length + footer
            if not length or end > size:
                return
            try:
                record = parse(file.read(length + footer)[:length])
            except Exception:  # protobuf's DecodeError, which neither package exports
                return
            yield end, record
