"""A log's curves. A long one is read in parts, on several cores."""

import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from hookcore._report.rows import Row, columns, parse
from hookcore._report.series import Series
from hookcore._report.table import Table

_FIRST_BYTES, _BYTES_AT_ONCE = 2**14, 2**22
_BYTES_IN_A_PART = 2**25
_MOST_WORKERS = 8


@dataclass
class Part:
    series: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    last_step: int | None = None
    unreadable_lines: int = 0


def read_logs(paths: Sequence[Path], meanwhile: Callable[[], object]) -> list[list[Part]]:
    """Each log's parts, in order."""
    sizes = [it.stat().st_size if it.is_file() else 0 for it in paths]
    starts = [range(0, size, _BYTES_IN_A_PART) for size in sizes]
    spans = [
        (path, start, min(start + _BYTES_IN_A_PART, size))
        for path, size, own in zip(paths, sizes, starts, strict=True)
        for start in own
    ]
    if sum(sizes) <= _BYTES_IN_A_PART:
        meanwhile()
        parts = iter([_read_part(*it) for it in spans])
    else:
        with ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_WORKERS, len(spans))) as pool:
            coming = pool.map(_read_part, *zip(*spans, strict=True))
            meanwhile()
            parts = iter(list(coming))
    return [list(islice(parts, len(it))) for it in starts]


def _read_part(path: Path, start: int, end: int) -> Part:
    part, table = Part(), Table()
    for block in blocks(path, start, end):
        if (read := table.read(block)) is not None:
            part.last_step, found = read
        else:
            rows, unreadable = rows_in(block)
            part.unreadable_lines += unreadable
            if not rows:
                continue
            part.last_step, found = rows[-1]["step"], list(columns(rows))
            table.learn(rows, [name for name, _, _ in found])
        for name, steps, values in found:
            part.series[name].extend(steps, values)
    return part


def blocks(path: Path, start: int, end: int) -> Iterator[bytes]:
    """The lines that begin in that span. Blocks start short, while their names are still new."""
    with path.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        size = _FIRST_BYTES
        while block := file.read(max(0, min(size, end - file.tell()))):
            yield block if block.endswith(b"\n") else block + file.readline()
            size = min(4 * size, _BYTES_AT_ONCE)


def rows_in(block: bytes) -> tuple[list[Row], int]:
    return parse(io.TextIOWrapper(io.BytesIO(block), "utf-8-sig", "replace").readlines())
