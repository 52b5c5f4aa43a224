"""Where the global generators are, without a copy of their state."""

import ctypes
import random
import sys
import zlib
from collections.abc import Sequence
from typing import Any

from hookcore._contracts.protocols import Random


class RandomDigests:
    def __init__(self, framework: Random) -> None:
        import numpy as np

        self._random = framework
        self._numpy: Any = np.random
        self._bits: Any = None
        self._of_python = _words_of_python()
        self._of_numpy: Any = None

    def of_generators(self) -> tuple[int, int, int]:
        """Of Python's, NumPy's and the framework's global one. These are plain numbers at once."""
        if (bits := self._numpy.get_bit_generator()) is not self._bits:
            self._bits, self._of_numpy = bits, _words_of(bits)
        python, numpy = self._of_python or _copied_words_of_python(), self._of_numpy
        # The place in a Mersenne Twister's block and one word of it say where it is.
        return (
            python[2] ^ python[0],
            numpy[1] ^ numpy[624] if numpy else zlib.crc32(repr(bits.state).encode()),
            self._random.digest(),
        )


def _copied_words_of_python() -> Sequence[int]:
    *block, place = random.getstate()[1]
    return [place, *block]


def _words_of_python() -> Sequence[int] | None:
    """`getstate` makes 625 integers. In CPython they follow the object's head, the place first."""
    generator = getattr(random.getstate, "__self__", None)
    if sys.implementation.name != "cpython" or type(generator) is not random.Random:
        return None
    words = _words_at(id(generator) + object.__basicsize__)
    return words if list(words) == _copied_words_of_python() else None


def _words_of(bits: Any) -> Sequence[int] | None:
    """Its `state` would copy the whole block. The place follows the block's 624 words."""
    return _words_at(bits.ctypes.state_address) if type(bits).__name__ == "MT19937" else None


def _words_at(address: int) -> Sequence[int]:
    return memoryview((ctypes.c_uint32 * 625).from_address(address)).cast("B").cast("I")
