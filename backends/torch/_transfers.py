"""Sending batches to a GPU while it computes."""

from __future__ import annotations

import torch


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
