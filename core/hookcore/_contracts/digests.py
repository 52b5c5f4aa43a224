"""The digest of what is on the host."""

import zlib
from typing import Any

DIGEST_PRIME = 2**32 - 5
"""Wide sums are taken modulo this. Their low bits alone would miss that a tensor was doubled."""
_FEW_BYTES = 4096


def host_digest(value: Any) -> int:
    """0 for an object whose contents cannot be told."""
    if hasattr(value, "tobytes"):
        return 0 if getattr(value, "dtype", None) == "O" else zlib.crc32(value.tobytes())
    return zlib.crc32(repr(value).encode()) if isinstance(value, str | bytes | int | float) else 0


def words_of(array: Any) -> Any:
    """A view of a contiguous array for `sum_of_words`: as wide as its size allows."""
    own = array.reshape(-1).view("u1")
    if own.size <= _FEW_BYTES:
        return memoryview(own)
    return own.view("u8" if own.size % 8 == 0 else f"u{min(4, array.itemsize)}")


def sum_of_words(words: Any) -> int:
    """Several times quicker than a checksum on all but a few bytes."""
    return (
        zlib.crc32(words)
        if type(words) is memoryview
        else int(words.sum(None, "u8")) % DIGEST_PRIME
    )


def weight_digest(array: Any) -> int:
    return sum_of_words(words_of(array))
