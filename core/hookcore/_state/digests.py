"""Small numbers that differ whenever a batch, a generator or a weight differs by one bit."""

import ctypes
import random
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from hookcore._contracts.protocols import Engine
from hookcore._data.batches import leaves


class Digests:
    """What `trainer.digests()` gives. Those of tensors stay on the device until `read`."""

    def __init__(self, engine: Engine, loss: Callable[[], tuple[Any, int]]) -> None:
        import numpy as np

        self._tensors, self._random = engine.tensors, engine.random
        self._names, self._of_parameters = engine.weights.digester(engine.tensors)
        self._loss = loss
        self._numpy: Any = np.random
        self._bits: Any = None
        self._of_numpy: Callable[[], int]
        self._of_python = _reader_of_python()

    @property
    def names(self) -> Sequence[str]:
        """The parameters, as they were when this object was made."""
        return self._names

    def of_weights(self) -> Any:
        """One for each of `names`, of this rank's own part."""
        return self._of_parameters()

    def of_batches(self, batches: list[Any]) -> Any:
        """One for each leaf."""
        batch = batches[0] if len(batches) == 1 else batches
        if type(batch) in (tuple, list):
            for item in batch:
                if not hasattr(item, "shape"):
                    break
            else:
                return self._tensors.digests(batch)
        return self._tensors.digests(list(leaves(batch)))

    def of_loss(self) -> Any:
        """The loss of the iteration's last batch, for `read_losses`."""
        return self._loss()

    def of_generators(self) -> tuple[int, int, int]:
        """Of Python's, NumPy's and the framework's global one. These are plain numbers at once."""
        if (bits := self._numpy.get_bit_generator()) is not self._bits:
            self._bits, self._of_numpy = bits, _reader_of(bits)
        # The place in a Mersenne Twister's block and one word of it say where it is.
        return self._of_python(), self._of_numpy(), self._random.digest()

    def read(self, digests: Sequence[Any]) -> list[list[int]]:
        """Bring results of `of_weights` and `of_batches` to the host."""
        return self._tensors.read_digests(digests)

    def read_losses(self, losses: Sequence[Any]) -> list[float]:
        rows = self._tensors.read([row for row, _ in losses])
        return [row[at] for row, (_, at) in zip(rows, losses, strict=True)]


def _reader_of_python() -> Callable[[], int]:
    """`getstate` makes 625 integers. In CPython they follow the object's head, the place first."""

    def slowly() -> int:
        words = random.getstate()[1]
        return int(words[1] ^ words[-1])

    generator = getattr(random.getstate, "__self__", None)
    if sys.implementation.name != "cpython" or type(generator) is not random.Random:
        return slowly
    words = (ctypes.c_uint32 * 625).from_address(id(generator) + object.__basicsize__)
    is_known = (*words[1:], words[0]) == random.getstate()[1]
    return (lambda: int(words[2] ^ words[0])) if is_known else slowly


def _reader_of(bits: Any) -> Callable[[], int]:
    if type(bits).__name__ != "MT19937":
        return lambda: zlib.crc32(repr(bits.state).encode())
    # Its `state` would copy the whole block. The place follows the block's 624 words.
    words = (ctypes.c_uint32 * 625).from_address(bits.ctypes.state_address)
    return lambda: int(words[1] ^ words[624])
