"""Exchanging Python objects through a framework that only gathers arrays."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from hookcore._contracts.protocols import Communicator

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")


class ByteCommunicator(Communicator):
    def gather_bytes(self, message: NDArray[Any]) -> Sequence[NDArray[Any]]:
        """Every rank's uint8 vector. All have the same length."""
        raise NotImplementedError

    def all_gather(self, value: T) -> list[T]:
        import numpy as np

        payload = pickle.dumps(value)
        [longest] = self.maximum([len(payload)])
        # Few distinct sizes, since JAX compiles for each. Unpickling ignores the padding.
        size = max(1024, 1 << int(longest - 1).bit_length())
        gathered = self.gather_bytes(np.frombuffer(payload.ljust(size, b"\0"), np.uint8).copy())
        return [pickle.loads(message.tobytes()) for message in gathered]
