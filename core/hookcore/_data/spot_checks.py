"""A quick checksum of a few of the samples that a dataset holds.

It tells whether ranks have the same dataset, and is all that formats 1 and 2 know of theirs.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from hookcore._contracts.protocols import Tensors
from hookcore._data.batches import fingerprint, leaves
from hookcore._data.holdings import items_of, shape_of

_SAMPLES = 32
_MOST_COLUMNS = 16


def dataset_checksum(parts: Iterable[Any], tensors: Tensors) -> int | None:
    """From some rows of each array or list that has one for each sample; None if there is none."""
    sums = [_of_column(column, tensors) for part in parts for column in _columns(part)]
    known = [it for it in sums if it is not None]
    return zlib.crc32(repr(known).encode()) if known else None


def _columns(part: Any) -> Iterator[Any]:
    if _is_column(part):
        yield part
        return
    attributes = getattr(part, "__dict__", {})
    if isinstance(attributes.get("_fingerprint"), str):  # of Hugging Face's datasets
        yield [attributes["_fingerprint"]]
        return
    try:
        size = len(part)
    except (TypeError, NotImplementedError, ValueError, RuntimeError, OverflowError):
        return
    for name, value in attributes.items():
        if name == "dataset" and _is_column(value):  # under a subset
            yield value
        elif "cache" not in name:
            is_table = issubclass(type(value), tuple | list | dict) and len(value) <= _MOST_COLUMNS
            inner = (
                (value.values() if isinstance(value, dict) else items_of(value)) if is_table else ()
            )
            yield from (it for it in (value, *inner) if _is_column(it) and len(it) == size)


def _is_column(value: Any) -> bool:
    is_array = bool(shape_of(value)) and hasattr(value, "__len__")
    return is_array or type(value) in (list, tuple, range)


def _of_column(column: Any, tensors: Tensors) -> int | None:
    count = len(column)
    if count and type(column) is list and type(column[0]) is int:
        return zlib.crc32(repr(column[:: count // 100_000 + 1]).encode())  # a fold's indices
    rows = column.iloc if hasattr(column, "iloc") else column
    places = sorted({at * (count - 1) // (_SAMPLES - 1) for at in range(_SAMPLES * bool(count))})
    try:
        some = [
            rows[at].tolist() if rows is not column and rows[at].ndim else rows[at] for at in places
        ]
    except (LookupError, TypeError, AttributeError):  # a table that is not indexed by row
        return None
    # Only a file's name counts, since the data may have been copied to another disk.
    named = (
        os.path.basename(it) if isinstance(it, str | os.PathLike) else it for it in leaves(some)
    )
    return fingerprint(list(named), tensors)
