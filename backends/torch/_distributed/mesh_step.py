"""The update of a model whose parameters lie on a mesh."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from hookcore.backends.torch._distributed.layout import Layout
from hookcore.backends.torch._distributed.sharding import by_layout, is_sharded, local
from hookcore.backends.torch._step import TorchStep, average_over
from hookcore.backends.torch._tensors import TorchTensors
from hookcore.backends.torch._weights import TorchWeights
from hookcore.engine import Communicator


class MeshStep(TorchStep):
    def __init__(
        self,
        optimizer: Any,
        loss_fn: Any,
        weights: TorchWeights,
        tensors: TorchTensors,
        ranks: Communicator,
        scales_loss: bool,
        layout: Layout,
    ) -> None:
        self._layout = layout
        super().__init__(
            optimizer, loss_fn, weights, tensors, ranks, scales_loss, layout.shared_samples
        )

    def averaged_by_the_model(self) -> list[Any]:
        return list(filter(self._layout.is_averaged, self.weights.root.parameters()))

    def average_gradients(self, parameters: list[Any]) -> None:
        # Plain ones over all ranks, which keeps them equal whatever a kernel rounds.
        super().average_gradients(parameters)
        if parts := [
            it for it in parameters if is_sharded(it) and not self._layout.is_averaged(it)
        ]:
            _complete(parts)
            average_over(self._layout.copies, parts, self.tensors.device)

    def backward(self, batches: list[Any]) -> None:
        super().backward(batches)
        _complete(self.parameters())

    def step_optimizers(self) -> None:
        with _groups_by_layout(self.optimizers):
            super().step_optimizers()


def start_alike(weights: TorchWeights, layout: Layout, device: torch.device) -> None:
    """Give the first data rank's values to all that `fully_shard` does not manage."""
    for tensor in weights.tensors().values():
        if layout.is_averaged(tensor) or tensor.layout != torch.strided:
            continue
        group = layout.copies if is_sharded(tensor) else None
        part = local(tensor)
        sent = part.to(device).contiguous()
        dist.broadcast(sent, group=group, group_src=0)
        part.copy_(sent)


def _complete(parameters: list[Any]) -> None:
    """Under sequence parallelism each rank has only a summand of some gradients."""
    for it in parameters:
        if is_sharded(it.grad) and it.grad.placements != it.placements:
            it.grad = it.grad.redistribute(placements=it.placements)


@contextmanager
def _groups_by_layout(optimizers: list[Any]) -> Iterator[None]:
    """PyTorch's optimizers give a whole group to one kernel, which cannot mix meshes."""
    stock = [
        (it, it.param_groups)
        for it in optimizers
        if type(it).__module__.startswith(f"{torch.optim.__name__}.") and "foreach" in it.defaults
    ]
    try:
        for optimizer, groups in stock:
            optimizer.param_groups = [
                {**it, "params": alike} for it in groups for alike in by_layout(it["params"])
            ]
        yield
    finally:
        for optimizer, groups in stock:
            optimizer.param_groups = groups
