"""Tensors in safetensors files, through NumPy, so that reading them needs no framework."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # gives NumPy bfloat16
import numpy as np
from safetensors.numpy import load_file, save_file

from hookcore._io.tensor_files import ReusesBuffers, write_safetensors
from hookcore.engine import Communicator, PendingWrite, Writer


class KerasWriter(ReusesBuffers, Writer):
    def __init__(
        self,
        ranks: Communicator,
        to_host: Callable[[Any], Any] = np.asarray,
        from_host: Callable[[Any], Any] = np.asarray,
    ) -> None:
        """Both functions keep the data type, and need not copy."""
        super().__init__(ranks)
        self._to_host, self._from_host = to_host, from_host

    def snapshot(
        self, folder: Path, stem: str, tensors: dict[str, Any], *, shared: bool
    ) -> PendingWrite:
        return _Write(self.copies(stem, tensors, self._copy), folder / f"{stem}.safetensors")

    def _copy(self, tensor: Any, buffer: Any) -> Any:
        if buffer is None:
            return np.array(self._to_host(tensor), order="C")
        np.copyto(buffer, self._to_host(tensor))
        return buffer

    def read(self, folder: Path, stem: str) -> dict[str, Any]:
        return self.from_safetensors(folder / f"{stem}.safetensors")

    def to_safetensors(self, tensors: dict[str, Any], path: Path | None) -> None:
        if path is not None:
            _Write({name: self._copy(it, None) for name, it in tensors.items()}, path).write()

    def from_safetensors(self, path: Path) -> dict[str, Any]:
        return {name: self._from_host(it) for name, it in load_file(path).items()}


class _Write:
    def __init__(self, arrays: dict[str, Any], path: Path) -> None:
        self._arrays, self._path = arrays, path

    def write(self) -> None:
        write_safetensors(save_file, self._arrays, self._path)

    def nonfinite(self, names: Collection[str]) -> str | None:
        among = (name for name in self._arrays if name in names)
        return next((it for it in among if not np.isfinite(self._arrays[it]).all()), None)
