from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hookcore import BaseTrainer, UnsupportedError
from hookcore.backends.jax import Trainer
from hookcore.conformance._kit import Kit, Layer

# isort: split
import jax  # after the backend, whose error for a missing framework says how to install it
import jax.numpy as jnp
import optax
from flax import nnx


class _Dot(nnx.Module):
    def __init__(self, initial: Sequence[float]) -> None:
        self.w = nnx.Param(jnp.array(initial, jnp.float32))

    def __call__(self, x: Any) -> Any:
        return (x * self.w[...]).sum(1)


class _Group(nnx.Module):
    def __init__(self, models: dict[str, Any]) -> None:
        for name, model in models.items():
            setattr(self, name, model)


def _grain_loader(dataset: Any, batch_size: int, shuffle: bool, workers: int, share: slice) -> Any:
    try:
        import grain
    except ModuleNotFoundError:
        raise UnsupportedError("JAX has no loader, and grain is not installed.") from None

    samples = grain.MapDataset.source(dataset)
    batches = (samples.shuffle(seed=0) if shuffle else samples)[share].batch(batch_size)
    return batches.to_iter_dataset(grain.ReadOptions(workers, prefetch_buffer_size=workers))


class JaxKit(Kit):
    name = "jax"
    loader_is_seeded = False  # grain reads on threads, and has `random_map` for augmentation

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer:
        return Trainer(model, optimizer, loss_fn, **options)

    def dot(self, initial: Sequence[float]) -> Any:
        return _Dot(initial)

    def mlp(self, layers: Sequence[Layer], *, dropout: float = 0.0, batchnorm: bool = False) -> Any:
        rngs = nnx.Rngs(0)
        width = len(layers[0][0])
        parts: list[Any] = [nnx.BatchNorm(width, momentum=0.9, rngs=rngs)] if batchnorm else []
        for matrix, bias in layers:
            linear: Any = nnx.Linear(*matrix.shape, kernel_init=nnx.initializers.zeros, rngs=rngs)
            linear.kernel, linear.bias = nnx.Param(jnp.array(matrix)), nnx.Param(jnp.array(bias))
            parts += [linear, jnp.tanh, nnx.Dropout(dropout, rngs=rngs)]
        return nnx.Sequential(*parts[:-2])

    def group(self, **models: Any) -> Any:
        return _Group(models)

    def optimizer(self, model: Any, kind: str, lr: float) -> Any:
        if kind == "adamw":
            return optax.inject_hyperparams(optax.adamw)(lr, weight_decay=0.01)
        return optax.inject_hyperparams(optax.sgd)(lr, 0.9 if kind == "momentum" else None)

    def halving_scheduler(self, optimizer: Any, lr: float) -> Any:
        return optax.exponential_decay(lr, 1, 0.5)

    def plain_loop(
        self, model: Any, optimizer: Any, loss_fn: Callable[..., Any], batches: Iterable[Any]
    ) -> list[float]:
        @nnx.jit
        def step(model: Any, stepper: Any, batch: Any) -> Any:
            loss, gradients = nnx.value_and_grad(loss_fn)(model, batch)
            stepper.update(model, gradients)
            return loss

        stepper = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
        return [float(step(model, stepper, batch)) for batch in batches]

    def backward(self, model: Any, loss_fn: Callable[..., Any], batch: Any) -> Any:
        return nnx.grad(loss_fn)(model, batch)

    def tensor(self, array: Any) -> Any:
        return jnp.array(array)

    def modes(self, model: Any) -> list[bool]:
        return [
            not (it.deterministic if isinstance(it, nnx.Dropout) else it.use_running_average)
            for it in model.layers
            if isinstance(it, nnx.Dropout | nnx.BatchNorm)
        ]

    def freeze_batchnorm(self, model: Any) -> None:
        model.layers[0].eval()

    def read_weights(self, checkpoint: Any) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            return dict(checkpointer.restore(checkpoint / "model"))

    def loader(
        self, dataset: Any, batch_size: int, *, shuffle: bool = False, workers: int = 0
    ) -> Any:
        return _grain_loader(dataset, batch_size, shuffle, workers, slice(None))

    def distributed_loader(self, dataset: Any, batch_size: int, *, shuffle: bool = False) -> Any:
        share = slice(jax.process_index(), None, jax.process_count())
        return _grain_loader(dataset, batch_size, shuffle, 0, share)

    def rank_environment(self, rank: int, world_size: int, ports: Sequence[int]) -> dict[str, str]:
        return {"HOOKCORE_JAX_RANK": f"127.0.0.1:{ports[0]} {world_size} {rank}"}

    def join_ranks(self) -> int:
        address, world_size, rank = os.environ["HOOKCORE_JAX_RANK"].split()
        jax.distributed.initialize(
            address,
            int(world_size),
            int(rank),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        return int(rank)


class FusedJaxKit(JaxKit):
    name = "jax-fused"

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer:
        return Trainer(model, optimizer, loss_fn, **{"fuse": 8, **options})
