"""The digest of what is on the host, and the constants of a device's."""

from collections.abc import Callable
from functools import cache
from typing import Any

DIGEST_PRIME = 2**32 - 5
"""A device's sums are taken modulo this. Their low bits would miss that a tensor was doubled."""
DIGEST_PIECE = 2**20
"""So many words are summed at a time, which bounds the memory that it takes."""


def place_factors() -> Any:
    """An odd number for each place in a piece. They follow no line, or [1, 0, 0, 1] and
    [0, 1, 1, 0] would have one sum."""
    import numpy as np

    mixed = np.arange(1, DIGEST_PIECE + 1, dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA77)
    return (mixed ^ mixed >> 13 | 1).astype(np.int64)


@cache
def hasher() -> Callable[[Any], int]:
    """Of contiguous memory, at the speed at which that can be read."""
    from xxhash import xxh3_64_intdigest

    return xxh3_64_intdigest


def host_digest(value: Any) -> int:
    """0 for an object whose contents cannot be told."""
    if hasattr(type(value), "tobytes"):
        if not getattr(getattr(value, "dtype", None), "hasobject", False):
            return hasher()(value.tobytes())
        value = value.tolist()  # its own bytes are addresses
    if isinstance(value, list | tuple):
        value = str(list(map(host_digest, value)))
    return hasher()(repr(value).encode()) if isinstance(value, str | bytes | int | float) else 0
