"""What the loop does with a framework's tensors and random state."""

from __future__ import annotations

import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hookcore._contracts.digests import host_digest
from hookcore._contracts.errors import UnsupportedError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Row = tuple[tuple[tuple[str, ...], int], Any]
"""`((names, samples), numbers)`: one batch's metrics, perhaps still on the device.

`numbers` is one weight, or one for each name, followed by a value for each name.
"""


class Tensors(ABC):
    """Recognising, moving and reading the framework's tensors."""

    device: Any

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def to_device(self, batch: Any) -> Any:
        """Put the arrays of a nested batch on the device."""

    def send_ahead(self, batch: Any) -> Any:
        """What the thread of `prefetch` does with a batch."""
        return self.to_device(batch)

    @abstractmethod
    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """Copy to the host. Floats that NumPy lacks become float32."""

    @abstractmethod
    def clone(self, tensor: Any) -> Any:
        """Copy on the device, free of any graph."""

    @abstractmethod
    def keep_scalar(self, value: Any) -> Any:
        """Return one number in a form that later steps cannot change; None if it is not one."""

    @abstractmethod
    def read(self, rows: Sequence[Any]) -> list[list[float]]:
        """Bring rows of numbers to the host. This is the only way that metrics get there."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def concat(self, tensors: Sequence[Any]) -> Any:
        """Along the first axis."""
        raise UnsupportedError("This backend has no micro_batch.")

    def weighted_mean(self, values: Sequence[Any], weights: Sequence[Any]) -> Any:
        """Of scalar tensors and numbers, on the device. One of no weight may be NaN."""
        raise UnsupportedError("This backend has no micro_batch.")

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError)

    def raise_late_errors(self, results: Any) -> None:
        """For a framework that tells of a lack of memory only once its results are awaited."""
        return None

    def peak_memory(self) -> int | None:
        """The most bytes ever in use on an accelerator; None on a CPU."""
        return None

    def accelerator_use(self) -> dict[str, float]:
        """ "memory_bytes" and "busy_percent", as far as the framework knows them."""
        return {}

    def norms(self, tensors: Sequence[Any]) -> list[float]:
        """Each one's L2 norm, in one read of the device."""
        import numpy as np

        return [float(np.linalg.norm(self.to_numpy(it).ravel() * np.float64(1))) for it in tensors]

    def digests(self, values: Sequence[Any]) -> Any:
        """Up to 64 bits for each tensor, array or plain value, perhaps still on the device."""
        return [host_digest(self.to_numpy(it) if self.is_tensor(it) else it) for it in values]

    @property
    def digest_method(self) -> str:
        """Digests can be compared only with those of the same method."""
        return "xxh3"

    def read_digests(self, digests: Sequence[Any]) -> list[list[int]]:
        return list(digests)

    def placement(self, tensor: Any) -> Any:
        """Plain data that `place` needs to make a tensor read from a file like `tensor`."""
        return None

    def place(self, stored: Any, placement: Any) -> Any:
        return stored


class Random(ABC):
    """The framework's global random state."""

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def get(self) -> Any: ...

    @abstractmethod
    def set(self, state: Any) -> None: ...

    def digest(self) -> int:
        return zlib.crc32(pickle.dumps(self.get()))
