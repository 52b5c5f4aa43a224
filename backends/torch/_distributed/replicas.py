"""DistributedDataParallel over an optimizer's parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hookcore._eager.replicas import Replicas
from hookcore.backends.torch import _private


class _Holder(nn.Module):
    def __init__(self, parameters: list[Any], sparse_layers: list[Any]) -> None:
        super().__init__()
        # DDP tells a sparse gradient by the first module in which it finds the parameter.
        self.sparse = nn.ModuleList(sparse_layers)
        self.held = _private.holding(nn.Module(), parameters)

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class TorchReplicas(Replicas):
    def wrap(self, parameters: list[Any]) -> Any:
        sparse_layers = [
            it
            for it in self._weights.modules()
            if isinstance(it, nn.Embedding | nn.EmbeddingBag) and it.sparse
            if id(it.weight) in self._held_ids
        ]
        self._sparse = {id(it.weight) for it in sparse_layers}
        return nn.parallel.DistributedDataParallel(_Holder(parameters, sparse_layers))

    def new_parameter(self, size: int) -> Any:
        return nn.Parameter(torch.zeros(size, dtype=torch.float32, device=self._tensors.device))

    def on_gradient(self, parameter: Any, call: Callable[[], None]) -> Any:
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        # Not among DDP's own hooks: running Python may collect an old wrapper, which edits those.
        return node, node.register_prehook(lambda _: call())

    def is_trainable(self, parameter: Any) -> bool:
        return bool(parameter.requires_grad)

    def set_trainable(self, parameter: Any, trainable: bool) -> None:
        parameter.requires_grad_(trainable)

    def drop_gradient(self, parameter: Any) -> None:
        parameter.grad = None

    def broadcast(self, tensors: list[Any]) -> None:
        if tensors:
            _private.broadcast_all([it.detach() for it in tensors])

    def zero_gradient(self, parameter: Any) -> Any:
        if id(parameter) not in self._sparse:
            return torch.zeros_like(parameter)
        no_rows = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
        return torch.sparse_coo_tensor(
            no_rows, parameter.detach()[:0], parameter.shape, check_invariants=False
        )
