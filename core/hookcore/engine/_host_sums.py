"""Digests of parameters in host memory, at the speed at which that can be read."""

from collections.abc import Callable
from typing import Any


class HostSums:
    """The wrapping sum of each one's words, through views that are kept while its memory stays."""

    def __init__(self, parameters: list[Any], memory_of: Callable[[Any], Any]) -> None:
        import numpy as np

        self._parameters, self._memory_of = parameters, memory_of
        self._addresses: list[int] | None = None
        self._sum, self._word = np.add.reduce, np.uint32

    def __call__(self) -> list[int]:
        addresses = [it.data_ptr() for it in self._parameters]
        if addresses != self._addresses:
            arrays = [self._memory_of(it).reshape(-1) for it in self._parameters]
            self._views = [it.view(f"u{min(4, it.itemsize)}") for it in arrays]
            are_shared = [it.ctypes.data for it in arrays] == addresses
            self._addresses = addresses if are_shared else None
        add, word = self._sum, self._word
        return [int(add(it, None, word)) for it in self._views]
