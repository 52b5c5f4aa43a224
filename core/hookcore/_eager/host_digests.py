"""Digests of parameters in host memory."""

from collections.abc import Callable
from typing import Any

from hookcore._contracts.digests import hasher


class HostDigests:
    """Each one's digest, through views that are kept while its memory stays."""

    def __init__(self, parameters: list[Any], memory_of: Callable[[Any], Any]) -> None:
        self._parameters, self._memory_of, self._hash = parameters, memory_of, hasher()
        self._addresses: list[int] | None = None

    def __call__(self) -> list[int]:
        addresses = [it.data_ptr() for it in self._parameters]
        if addresses != self._addresses:
            arrays = list(map(self._memory_of, self._parameters))
            self._views = [memoryview(it.reshape(-1).view("u1")) for it in arrays]
            are_shared = [it.ctypes.data for it in arrays] == addresses
            self._addresses = addresses if are_shared else None
        return list(map(self._hash, self._views))
