"""Digests of parameters in host memory, at the speed at which that can be read."""

from collections.abc import Callable
from typing import Any

from hookcore._contracts.digests import sum_of_words, words_of


class HostSums:
    """Each one's digest, through views that are kept while its memory stays."""

    def __init__(self, parameters: list[Any], memory_of: Callable[[Any], Any]) -> None:
        self._parameters, self._memory_of = parameters, memory_of
        self._addresses: list[int] | None = None

    def __call__(self) -> list[int]:
        addresses = [it.data_ptr() for it in self._parameters]
        if addresses != self._addresses:
            arrays = list(map(self._memory_of, self._parameters))
            self._words = list(map(words_of, arrays))
            are_shared = [it.ctypes.data for it in arrays] == addresses
            self._addresses = addresses if are_shared else None
        return list(map(sum_of_words, self._words))
