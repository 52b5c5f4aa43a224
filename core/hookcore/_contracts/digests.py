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
    if hasattr(value, "tobytes"):
        return 0 if getattr(value, "dtype", None) == "O" else hasher()(value.tobytes())
    return hasher()(repr(value).encode()) if isinstance(value, str | bytes | int | float) else 0
