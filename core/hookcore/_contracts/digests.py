"""The digest of what is on the host."""

from collections.abc import Callable
from functools import cache
from typing import Any

DIGEST_PRIME = 2**32 - 5
"""A device's sums are taken modulo this. Their low bits would miss that a tensor was doubled."""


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
