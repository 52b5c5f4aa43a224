"""Devices, precision, and moving tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from hookcore import ConfigError, UnsupportedError
from hookcore._data.batches import map_batch
from hookcore._eager.model import EagerTensors
from hookcore.backends.paddle import _private
from hookcore.engine import EngineOptions

_HALF = {"bf16": "bfloat16", "fp16": "float16"}
FLOAT8 = {"float8_e4m3fn": paddle.float8_e4m3fn, "float8_e5m2": paddle.float8_e5m2}
"""NumPy lacks these, and Paddle hands their bits over as int8."""
_NOT_IN_NUMPY = (paddle.bfloat16, *FLOAT8.values())


def choose_device(options: EngineOptions) -> str:
    if options.device != "auto":
        try:
            paddle.set_device(options.device)
        except (ValueError, RuntimeError, TypeError, AttributeError, OSError) as error:
            raise ConfigError(
                f'Paddle cannot use device={options.device!r} here ({error}). Use "auto" or "cpu".'
            ) from error
    device: str = paddle.get_device()
    if options.deterministic and device != "cpu":
        _make_deterministic(device)
    if options.precision != "fp32" and not _can_autocast(_HALF[options.precision]):
        raise UnsupportedError(
            f"Paddle cannot compute in {options.precision} on {device}: its autocast would stay in "
            'fp32. Use precision="fp32", or a GPU that supports it.'
        )
    return device


def _make_deterministic(device: str) -> None:
    if not device.startswith("gpu"):
        raise UnsupportedError(
            f"Paddle has switches for deterministic kernels only on a GPU, and this is {device}. "
            "Leave deterministic=True out."
        )
    paddle.set_flags(
        {
            "FLAGS_cudnn_deterministic": True,
            "FLAGS_embedding_deterministic": 1,
            "FLAGS_cudnn_exhaustive_search": False,
            "FLAGS_use_autotune": False,
        }
    )


def _can_autocast(dtype: str) -> bool:
    """Tried for real, because auto_cast silently does nothing where it is not supported."""
    try:
        with paddle.amp.auto_cast(dtype=dtype):
            ones = paddle.ones([2, 2])
            return bool(paddle.matmul(ones, ones).dtype == getattr(paddle, dtype))
    except RuntimeError:
        return False


def at_precision(fn: Callable[..., Any], precision: str) -> Callable[..., Any]:
    if precision == "fp32":
        return fn

    def autocast(model: Any, batch: Any) -> Any:
        with paddle.amp.auto_cast(dtype=_HALF[precision]):
            return fn(model, batch)

    return autocast


def _stored(tensor: Any) -> Any:
    """Of a sparse one, its places and values. As a dense one it might not fit into memory."""
    if not tensor.is_sparse():
        return tensor
    places = [tensor.indices()] if tensor.is_sparse_coo() else [tensor.crows(), tensor.cols()]
    return paddle.concat([it.flatten().astype("float64") for it in (*places, tensor.values())])


class PaddleTensors(EagerTensors):
    framework = paddle

    def __init__(self, device: str, *, keeps_float64: bool = False) -> None:
        self.device = device
        self._keeps_float64 = keeps_float64
        self.is_on_host = device == "cpu"
        self._place = paddle.CPUPlace() if self.is_on_host else paddle.empty([1]).place
        # A build for the CPU alone has nowhere else to keep a tensor.
        self._has_one_place = self.is_on_host and paddle.device.get_available_device() in (
            [],
            ["cpu"],
        )

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, paddle.Tensor)

    def is_float(self, tensor: Any) -> bool:
        return bool(paddle.is_floating_point(tensor))

    def to_device(self, batch: Any) -> Any:
        if self._has_one_place and type(batch) in (tuple, list):
            for item in batch:
                if type(item) is not paddle.Tensor:
                    break
            else:
                return batch
        return map_batch(self._leaf_to_device, batch)

    def _leaf_to_device(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = self.narrowed(leaf)
            if leaf.dtype.kind == "u" and leaf.itemsize > 1:  # it takes uint16 for bfloat16's bits
                leaf = leaf.astype(np.int32 if leaf.itemsize == 2 else np.int64)
            if self.device.startswith("gpu"):
                # On no second stream: Paddle's current one is shared by all threads, so a thread
                # that reads ahead would move the update's kernels with it.
                pinned = paddle.to_tensor(leaf, place=paddle.CUDAPinnedPlace())
                return pinned.cuda(blocking=False)
            return paddle.to_tensor(leaf, place=self._place)
        if isinstance(leaf, paddle.Tensor) and leaf.place != self._place:
            return leaf.to(self.device)
        return leaf

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        if tensor.is_selected_rows():  # the gradient of a sparse embedding
            raise ConfigError("Paddle's sparse gradients cannot be copied; use sparse=False.")
        tensor = tensor.to_dense() if tensor.is_sparse() else tensor
        tensor = tensor.astype("float32") if tensor.dtype in _NOT_IN_NUMPY else tensor
        copied: NDArray[Any] = tensor.numpy()
        return copied

    def copy_into(self, target: Any, value: Any) -> None:
        if not isinstance(value, paddle.Tensor):
            array = np.asarray(value)
            value = paddle.to_tensor(array.astype("float32") if array.dtype.kind == "V" else array)
        if value.dtype == paddle.int8 and target.dtype in FLOAT8.values():  # from `paddle.save`
            value = value.view(target.dtype)
        with paddle.no_grad():
            paddle.assign(value.to(target.place).astype(target.dtype), target)

    def stack(self, scalars: Sequence[Any]) -> Any:
        return paddle.stack(
            [
                it.astype("float32") if self.is_tensor(it) else paddle.full([], it, "float32")
                for it in scalars
            ]
        )

    def join(self, scalars: list[Any]) -> Any:
        return paddle.stack([it.to(self.device).astype("float64") for it in scalars])

    def norm_of(self, tensor: Any) -> Any:
        tensor = _private.entries_of(tensor)
        values = tensor.abs() if tensor.is_complex() else tensor
        wide = values if values.dtype == paddle.float64 else values.astype("float32")
        return wide.square().sum().sqrt()

    def memory_of(self, tensor: Any) -> Any:
        if not tensor.place.is_cpu_place():
            return None
        tensor = _stored(tensor)
        has_many = math.prod(tensor.shape) > 1  # `size` takes many times as long
        is_plain = has_many and tensor.is_contiguous() and tensor.dtype not in _NOT_IN_NUMPY
        return np.from_dlpack(tensor.detach()) if is_plain else np.ascontiguousarray(tensor.numpy())

    def words_of(self, tensor: Any) -> Any:
        own = _stored(tensor).detach().flatten()
        if own.is_complex():
            own = paddle.as_real(own).flatten()
        if own.dtype in (paddle.float64, paddle.int64):
            return own.contiguous().view(paddle.int32)
        return own.astype("float32").view(paddle.int32) if self.is_float(own) else own

    def synchronize(self) -> None:
        if not self.is_on_host:
            paddle.device.synchronize(self.device)

    def peak_memory(self) -> int | None:
        is_gpu = self.device.startswith("gpu")
        return int(paddle.device.cuda.max_memory_allocated(self.device)) if is_gpu else None

    def accelerator_use(self) -> dict[str, float]:
        is_gpu = self.device.startswith("gpu")
        return {"memory_bytes": paddle.device.cuda.memory_allocated(self.device)} if is_gpu else {}

    def placement(self, tensor: Any) -> Any:
        return "cpu" if tensor.place.is_cpu_place() else "device"

    def place(self, stored: Any, placement: Any) -> Any:
        return stored if placement == "cpu" else stored.to(self.device)
