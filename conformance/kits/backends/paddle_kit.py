from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hookcore import BaseTrainer
from hookcore.backends.paddle import Trainer
from hookcore.conformance._kit import GLOO_ON_LOOPBACK, Kit, Layer
from hookcore.tools import map_batch

# isort: split
import paddle  # after the backend, whose error for a missing framework says how to install it
from paddle import nn
from paddle.io import DataLoader, DistributedBatchSampler


class _Dot(nn.Layer):  # type: ignore[misc]
    def __init__(self, initial: Sequence[float]) -> None:
        super().__init__()
        self.w = self.create_parameter([len(initial)])
        self.w.set_value(paddle.to_tensor(initial, "float32"))

    def forward(self, x: Any) -> Any:
        return (x * self.w).sum(1)


class PaddleKit(Kit):
    name = "paddle"

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer:
        return Trainer(model, optimizer, loss_fn, **options)

    def plain_trainer(self, model: Any, optimizer: Any) -> BaseTrainer:
        return Trainer(model, optimizer, None, default_hooks=False)

    def dot(self, initial: Sequence[float]) -> Any:
        return _Dot(initial)

    def mlp(self, layers: Sequence[Layer], *, dropout: float = 0.0, batchnorm: bool = False) -> Any:
        parts = [nn.BatchNorm1D(len(layers[0][0]))] if batchnorm else []
        for matrix, bias in layers:
            linear = nn.Linear(*matrix.shape)
            linear.set_state_dict({"weight": matrix, "bias": bias})
            parts += [linear, nn.Tanh(), nn.Dropout(dropout)]
        return nn.Sequential(*parts[:-2])

    def group(self, **models: Any) -> Any:
        return nn.LayerDict(models)

    def optimizer(self, model: Any, kind: str, lr: float) -> Any:
        if kind == "adamw":
            return paddle.optimizer.AdamW(lr, parameters=model.parameters(), weight_decay=0.01)
        plain = paddle.optimizer.Momentum if kind == "momentum" else paddle.optimizer.SGD
        return plain(lr, parameters=model.parameters())

    def halving_scheduler(self, optimizer: Any, lr: float) -> Any:
        return paddle.optimizer.lr.ExponentialDecay(lr, 0.5)

    def plain_loop(
        self, model: Any, optimizer: Any, loss_fn: Callable[..., Any], batches: Iterable[Any]
    ) -> list[float]:
        losses = []
        for batch in batches:
            loss = loss_fn(model, map_batch(self.tensor, batch))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(loss.item())
        return losses

    def backward(self, model: Any, loss_fn: Callable[..., Any], batch: Any) -> Any:
        model.clear_gradients()
        loss_fn(model, batch).backward()

    def tensor(self, array: Any) -> Any:
        return paddle.to_tensor(array)

    def modes(self, model: Any) -> list[bool]:
        return [
            it.training for it in model.sublayers() if isinstance(it, nn.Dropout | nn.BatchNorm1D)
        ]

    def freeze_batchnorm(self, model: Any) -> None:
        next(it for it in model.sublayers() if isinstance(it, nn.BatchNorm1D)).eval()

    def read_weights(self, checkpoint: Any) -> dict[str, Any]:
        return dict(paddle.load(str(checkpoint / "model.pdparams"), return_numpy=True))

    def loader(
        self, dataset: Any, batch_size: int, *, shuffle: bool = False, workers: int = 0
    ) -> Any:
        return DataLoader(dataset, batch_size=batch_size, shuffle=shuffle, num_workers=workers)

    def distributed_loader(self, dataset: Any, batch_size: int, *, shuffle: bool = False) -> Any:
        sampler = DistributedBatchSampler(dataset, batch_size, shuffle=shuffle)
        return DataLoader(dataset, batch_sampler=sampler)

    def rank_environment(self, rank: int, world_size: int, ports: Sequence[int]) -> dict[str, str]:
        master, *endpoints = (f"127.0.0.1:{port}" for port in ports)
        return {
            "PADDLE_DISTRI_BACKEND": "gloo",
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": str(world_size),
            "PADDLE_MASTER": master,
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            **GLOO_ON_LOOPBACK,
        }

    def join_ranks(self) -> int:
        return int(paddle.distributed.get_rank())
