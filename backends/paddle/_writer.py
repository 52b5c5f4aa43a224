"""Tensors in `paddle.save` files, read back without running code from them."""

from __future__ import annotations

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.paddle import save_file

from hookcore._io.pickles import ArrayUnpickler
from hookcore._io.tensor_files import NothingToWrite, ReusesBuffers, write_safetensors
from hookcore.backends.paddle._tensors import FLOAT8
from hookcore.engine import PendingWrite, Writer

_FLOAT8_KEY = "Float8Types@@"


class PaddleWriter(ReusesBuffers, Writer):
    def snapshot(
        self, folder: Path, stem: str, tensors: dict[str, Any], *, shared: bool
    ) -> PendingWrite:
        if shared and self._ranks.rank != 0:
            return NothingToWrite()
        with paddle.no_grad():
            copies = self.copies(stem, tensors, _copy)
        arrays = {name: _as_array(it) for name, it in copies.items()}
        float8 = {
            k: kind for k, it in copies.items() for kind in FLOAT8 if it.dtype == FLOAT8[kind]
        }
        return ArrayWrite(arrays, folder / f"{stem}.pdparams", float8)

    def read(self, folder: Path, stem: str) -> dict[str, Any]:
        with (folder / f"{stem}.pdparams").open("rb") as file:
            stored = ArrayUnpickler(file).load()
        # Paddle reads uint16 as bfloat16, which is how it stores that.
        tensors = {
            name: paddle.to_tensor(stored.pop(name), place=paddle.CPUPlace())
            for name in list(stored)
            if isinstance(stored[name], np.ndarray)
        }
        float8 = stored.get(_FLOAT8_KEY, {})
        return tensors | {name: tensors[name].view(FLOAT8[it]) for name, it in float8.items()}

    def to_safetensors(self, tensors: dict[str, Any], path: Path | None) -> None:
        if path is not None:
            with paddle.no_grad():
                copies = {name: _copy(tensor, None) for name, tensor in tensors.items()}
            write_safetensors(save_file, copies, path, {"format": "paddle"})

    def from_safetensors(self, path: Path) -> dict[str, Any]:
        with safe_open(str(path), "paddle") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
            # The library cannot hand Paddle a tensor with no elements.
            return {
                name: paddle.zeros(shape) if 0 in shape else file.get_tensor(name)
                for name, shape in shapes.items()
            }


def _copy(tensor: Any, buffer: Any) -> Any:
    tensor = tensor.detach() if tensor.is_contiguous() else tensor.contiguous().detach()
    if not tensor.place.is_cpu_place():
        return tensor.cpu()
    if buffer is None:
        return tensor.clone()
    return paddle.assign(tensor, buffer)


def _as_array(tensor: Any) -> NDArray[Any]:
    """The same memory as an array; `.numpy()` would make a second copy."""
    if tensor.size == 0 or tensor.ndim == 0:
        return tensor.numpy()  # type: ignore[no-any-return]
    if tensor.dtype == paddle.bfloat16:
        return np.from_dlpack(tensor.view(paddle.int16)).view(np.uint16)
    return np.from_dlpack(tensor.view(paddle.int8) if tensor.dtype in FLOAT8.values() else tensor)


class ArrayWrite:
    def __init__(
        self, arrays: dict[str, NDArray[Any]], path: Path, float8: dict[str, str] | None = None
    ) -> None:
        """`float8` has the true type of the arrays that hold such bits as int8."""
        self._arrays, self._path = arrays, path
        self._types = {_FLOAT8_KEY: float8} if float8 else {}

    def write(self) -> None:
        """What `paddle.save` writes, but for pickle's memo, which keeps a copy of every array."""
        with self._path.open("wb") as file:
            pickler = pickle.Pickler(file, protocol=4)
            pickler.fast = True
            pickler.dump({**self._arrays, **self._types})

    def nonfinite(self, names: Collection[str]) -> str | None:
        for name, array in self._arrays.items():
            if name in names and array.dtype == np.uint16 and (array & 0x7F80 == 0x7F80).any():
                return name  # bfloat16 with every exponent bit set
            if name in names and array.dtype.kind == "f" and not np.isfinite(array).all():
                return name
        return None
