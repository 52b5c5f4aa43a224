"""Copies between the host and a GPU that do not stop its computation."""

from __future__ import annotations

import mmap
import weakref

import torch

_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable


class Transfers:
    """On a stream of their own, so that a copy does not queue behind the updates.

    Each copy is complete when it returns, since a loader may then fill the same memory again,
    pinned or not. That waits for this stream alone, and never for the computation.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu and not tensor.requires_grad:
            # With the device, or a new thread would open a context on the first GPU.
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                tensor = tensor.to(self._device)
        else:
            tensor = tensor.to(self._device)
        if type(tensor) is torch.Tensor:
            # Or its memory would go to the next copy while queued work has yet to read it.
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    """Page-locked memory of its size, which goes back to the system with the result.

    `pin_memory=True` would round the size up to a power of two, and keep the memory when freed.
    """
    pages = mmap.mmap(-1, max(tensor.nbytes, tensor.element_size()))
    flat, runtime = torch.frombuffer(pages, dtype=tensor.dtype), torch.cuda.cudart()
    address, buffer = flat.data_ptr(), flat[: tensor.numel()].view(tensor.shape)
    torch.cuda.check_error(runtime.cudaHostRegister(address, len(pages), _FOR_ALL_GPUS))
    # The argument keeps the pages until they are unlocked. At exit, CUDA may have ended already.
    weakref.finalize(buffer, lambda _: runtime.cudaHostUnregister(address), pages).atexit = False
    return buffer
