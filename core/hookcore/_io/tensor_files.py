"""What the backends' writers share."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from hookcore._contracts.protocols import Communicator


class ReusesBuffers:
    """A mixin for a `Writer`. Copying into the last snapshot's memory is what makes it quick."""

    def __init__(self, ranks: Communicator) -> None:
        self._ranks = ranks
        self._buffers: dict[str, dict[str, Any]] = {}

    def copies(
        self, stem: str, tensors: dict[str, Any], copy: Callable[[Any, Any], Any]
    ) -> dict[str, Any]:
        """`copy(tensor, buffer)` of each. The buffer is None unless an earlier one fits."""
        earlier, copies = self._buffers.pop(stem, {}), {}
        for name, tensor in tensors.items():
            buffer = earlier.pop(name, None)
            if buffer is not None and (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                buffer = None
            copies[name] = copy(tensor, buffer)
        self._buffers[stem] = copies
        return copies

    def release(self) -> None:
        self._buffers.clear()


class NothingToWrite:
    """The `PendingWrite` of a rank whose tensors rank 0 writes."""

    def write(self) -> None:
        return None

    def nonfinite(self, names: Collection[str]) -> str | None:
        return None


def write_safetensors(
    save_file: Callable[..., None], tensors: Any, path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Call one of safetensors' `save_file`, so that it behaves as Python's own files do."""
    from safetensors import SafetensorError

    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, str(path), metadata)
    except SafetensorError as error:
        if match := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(path)) from error
        raise
    with suppress(OSError):  # some network disks have no modes
        path.chmod(mode)  # it writes through a temporary file, which only the owner can read
