"""The digest of what is on the host."""

import zlib
from typing import Any


def host_digest(value: Any) -> int:
    """0 for an object whose contents cannot be told."""
    if hasattr(value, "tobytes"):
        return 0 if getattr(value, "dtype", None) == "O" else zlib.crc32(value.tobytes())
    return zlib.crc32(repr(value).encode()) if isinstance(value, str | bytes | int | float) else 0
