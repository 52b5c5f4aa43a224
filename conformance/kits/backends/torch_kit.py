from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hookcore import BaseTrainer
from hookcore.backends.torch import Trainer
from hookcore.conformance._kit import GLOO_ON_LOOPBACK, Kit, Layer
from hookcore.tools import map_batch

# isort: split
import torch  # after the backend, whose error for a missing framework says how to install it
from safetensors.numpy import load_file
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def _device() -> torch.device:
    """The one that the trainer chooses, so that a plain loop computes there too."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class _Dot(nn.Module):
    def __init__(self, initial: Sequence[float]) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.tensor(initial, dtype=torch.float32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x * self.w).sum(1)


class TorchKit(Kit):
    name = "torch"

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer:
        return Trainer(model, optimizer, loss_fn, **options)

    def plain_trainer(self, model: Any, optimizer: Any) -> BaseTrainer:
        return Trainer(model, optimizer, None, default_hooks=False)

    def dot(self, initial: Sequence[float]) -> Any:
        return _Dot(initial).to(_device())

    def mlp(self, layers: Sequence[Layer], *, dropout: float = 0.0, batchnorm: bool = False) -> Any:
        parts: list[nn.Module] = [nn.BatchNorm1d(len(layers[0][0]))] if batchnorm else []
        for matrix, bias in layers:
            linear = nn.Linear(*matrix.shape)
            linear.load_state_dict({"weight": torch.tensor(matrix.T), "bias": torch.tensor(bias)})
            parts += [linear, nn.Tanh(), nn.Dropout(dropout)]
        return nn.Sequential(*parts[:-2]).to(_device())

    def group(self, **models: Any) -> Any:
        return nn.ModuleDict(models)

    def optimizer(self, model: Any, kind: str, lr: float) -> Any:
        if kind == "adamw":
            return torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01)
        return torch.optim.SGD(model.parameters(), lr, momentum=0.9 if kind == "momentum" else 0)

    def halving_scheduler(self, optimizer: Any, lr: float) -> Any:
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def plain_loop(
        self, model: Any, optimizer: Any, loss_fn: Callable[..., Any], batches: Iterable[Any]
    ) -> list[float]:
        losses = []
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_fn(model, map_batch(self.tensor, batch))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    def backward(self, model: Any, loss_fn: Callable[..., Any], batch: Any) -> Any:
        model.zero_grad()
        loss_fn(model, batch).backward()

    def tensor(self, array: Any) -> Any:
        return torch.tensor(array).to(_device())

    def modes(self, model: Any) -> list[bool]:
        return [
            it.training for it in model.modules() if isinstance(it, nn.Dropout | nn.BatchNorm1d)
        ]

    def freeze_batchnorm(self, model: Any) -> None:
        next(it for it in model.modules() if isinstance(it, nn.BatchNorm1d)).eval()

    def read_weights(self, checkpoint: Any) -> dict[str, Any]:
        return load_file(checkpoint / "model.safetensors")

    def loader(
        self, dataset: Any, batch_size: int, *, shuffle: bool = False, workers: int = 0
    ) -> Any:
        return DataLoader(dataset, batch_size, shuffle=shuffle, num_workers=workers)

    def distributed_loader(self, dataset: Any, batch_size: int, *, shuffle: bool = False) -> Any:
        return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, shuffle=shuffle))

    def rank_environment(self, rank: int, world_size: int, ports: Sequence[int]) -> dict[str, str]:
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(world_size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(ports[0]),
            **GLOO_ON_LOOPBACK,
        }

    def join_ranks(self) -> int:
        return int(os.environ["RANK"])
