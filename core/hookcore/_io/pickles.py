"""Pickles of arrays, such as `paddle.save` writes, read without running code from them."""

import pickle
from typing import Any

import numpy as np

from hookcore._contracts.errors import CheckpointError

_RECONSTRUCT = np.empty(0).__reduce__()[0]  # its module differs between NumPy 1 and 2
_PARTS_OF_ARRAYS = {
    ("numpy", "dtype"): np.dtype,
    ("numpy", "ndarray"): np.ndarray,
    ("numpy.core.multiarray", "_reconstruct"): _RECONSTRUCT,
    ("numpy._core.multiarray", "_reconstruct"): _RECONSTRUCT,
}


class ArrayUnpickler(pickle.Unpickler):
    """A plain one would import and call whatever the file names. This one imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        return _PARTS_OF_ARRAYS.get((module, name)) or self.stand_in_for(module, name)

    def stand_in_for(self, module: str, name: str) -> Any:
        """What to use for a name that is no part of an array."""
        raise CheckpointError(f"A Paddle file asks for {module}.{name}, which is not an array.")
