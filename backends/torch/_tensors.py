"""Moving and reading tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hookcore._data.batches import map_batch
from hookcore._eager.model import EagerTensors
from hookcore.backends.torch._distributed.sharding import is_sharded, like, local, whole
from hookcore.backends.torch._transfers import Transfers

_NO_MEMORY = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "MPS backend out of memory",
)
"""Where PyTorch raises a plain `RuntimeError`."""
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def from_numpy(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    size = array.itemsize  # a field of a structured array may lie between its multiples
    if not array.flags.writeable or any(it < 0 or it % size for it in array.strides):
        array = array.copy()
    return torch.from_numpy(array)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's bits of it, as integers."""
    own: torch.Tensor = local(tensor.detach())
    if own.is_nested or own.layout != torch.strided:
        return torch.cat([_words(it).flatten().int() for it in _dense_parts(own)])
    own = own.int_repr() if own.is_quantized else own.resolve_conj().resolve_neg()
    own = torch.atleast_1d(own).contiguous()
    if own.stride(-1) != 1:  # a last axis of one element counts as contiguous with any stride
        own = own.clone(memory_format=torch.contiguous_format)
    return own.view({1: torch.uint8, 2: torch.int16}.get(own.element_size(), torch.int32))


def _dense_parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """What it stores. As one dense tensor, a sparse one might not fit into memory."""
    if tensor.is_nested:
        rows = tensor.unbind()
        return [torch.tensor([it.numel() for it in rows], device=tensor.device), *rows]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    stored = tensor.to_sparse_coo().coalesce()
    return [stored.indices(), stored.values()]


def _moves_itself(container: Any) -> bool:
    """Packed sequences and batches of graphs know which of their parts must stay on the CPU."""
    return not isinstance(container, Mapping) and callable(getattr(container, "to", None))


class TorchTensors(EagerTensors):
    framework = torch

    def __init__(self, device: torch.device, *, keeps_float64: bool = False) -> None:
        self.device = device
        self._keeps_float64 = keeps_float64
        self.is_on_host = device.type == "cpu"
        self._lacks_float64 = device.type == "mps"
        self._transfers = Transfers(device) if device.type == "cuda" else None

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def is_float(self, tensor: Any) -> bool:
        return bool(tensor.is_floating_point())

    def to_device(self, batch: Any) -> Any:
        if self.is_on_host and type(batch) in (tuple, list):
            for item in batch:
                if type(item) is not torch.Tensor or not item.is_cpu:
                    break
            else:
                return batch
        return map_batch(self._leaf_to_device, batch, None if self.is_on_host else _moves_itself)

    def _leaf_to_device(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = from_numpy(self.narrowed(leaf))
        if not isinstance(leaf, torch.Tensor):
            if self.is_on_host or not _moves_itself(leaf):
                return leaf
            moved = leaf.to(self.device)
            return leaf if moved is None else moved
        if self._lacks_float64 and leaf.dtype == torch.float64:
            leaf = leaf.float()  # a DataLoader makes it of Python's floats
        if self._transfers is not None and leaf.layout == torch.strided and not leaf.is_nested:
            return self._transfers.send(leaf)
        return leaf if leaf.device == self.device else leaf.to(self.device)

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        tensor = whole(tensor.detach())
        if tensor.is_nested:
            tensor = torch.nested.to_padded_tensor(tensor, 0)
        elif tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
            tensor = tensor.float()
        copied: NDArray[Any] = tensor.to("cpu", copy=True).numpy()
        return copied

    def copy_into(self, target: Any, value: Any) -> None:
        target.detach().copy_(self.shaped_like(value, target))

    def shaped_like(self, value: Any, target: torch.Tensor) -> torch.Tensor:
        """A tensor or an array as a tensor, sharded as `target` is."""
        tensor = value if isinstance(value, torch.Tensor) else from_numpy(np.asarray(value))
        if tensor.layout != target.layout:  # a weights file has a sparse one as dense
            tensor = tensor.to_dense()
            if target.layout != torch.strided:
                tensor = tensor.to_sparse(layout=target.layout, dense_dim=target.dense_dim())
        return like(tensor, target)

    def stack(self, scalars: Sequence[Any]) -> Any:
        def on_device(scalar: Any) -> torch.Tensor:
            if isinstance(scalar, torch.Tensor):
                return whole(scalar).to(self.device, torch.float32)
            return torch.full((), scalar, dtype=torch.float32, device=self.device)

        return torch.stack([on_device(scalar) for scalar in scalars])

    def join(self, scalars: list[Any]) -> Any:
        exact = torch.float32 if self._lacks_float64 else torch.float64
        if len({it.dtype for it in scalars}) > 1:  # stacking would narrow integers to a half type
            scalars = [it.to(exact) for it in scalars]
        return torch.stack([whole(it).to(self.device) for it in scalars]).to(exact)

    def norm_of(self, tensor: Any) -> Any:
        is_dense = tensor.layout == torch.strided
        values = tensor if is_dense else _dense_parts(tensor)[-1]
        is_wide = values.dtype in (torch.float32, torch.float64) or values.is_complex()
        return whole(torch.linalg.vector_norm(values if is_wide else values.float()))

    def memory_of(self, tensor: Any) -> Any:
        # Not `numpy`, after which PyTorch would refuse to resize the tensor.
        return np.from_dlpack(_words(tensor)) if tensor.is_cpu else None

    def words_of(self, tensor: Any) -> Any:
        return _words(tensor).flatten()

    def own_part(self, tensor: Any) -> Any:
        return local(tensor)

    def synchronize(self) -> None:
        if not self.is_on_host:
            torch.accelerator.synchronize(self.device)

    def is_out_of_memory(self, error: BaseException) -> bool:
        is_told = type(error) is RuntimeError and any(it in str(error) for it in _NO_MEMORY)
        return is_told or isinstance(error, torch.OutOfMemoryError | MemoryError)

    def peak_memory(self) -> int | None:
        if self.device.type in ("cuda", "xpu"):
            return torch.accelerator.max_memory_allocated(self.device)
        return None

    def accelerator_use(self) -> dict[str, float]:
        if self.device.type not in ("cuda", "xpu"):
            return {}
        use: dict[str, float] = {"memory_bytes": torch.accelerator.memory_allocated(self.device)}
        with suppress(Exception):  # it needs CUDA and nvidia-ml-py, whose errors have no base here
            use["busy_percent"] = torch.cuda.utilization(self.device)
        return use

    def placement(self, tensor: Any) -> Any:
        return "cpu" if tensor.is_cpu else "device"

    def place(self, stored: Any, placement: Any) -> Any:
        return stored if placement == "cpu" or is_sharded(stored) else stored.to(self.device)
