"""Runs the scenarios through Paddle's auto-parallel Engine, with `HookCallback`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from hookcore import BaseTrainer, Driver, History, UnsupportedError
from hookcore.backends.paddle._hosts.callback import HookCallback
from hookcore.backends.paddle._hosts.engine import _private as _private_engine
from hookcore.backends.paddle._hosts.engine.loop import EngineCall
from hookcore.backends.paddle._hosts.trainer import EngineTrainer
from hookcore.conformance._fixtures import mean_output, squared_error
from hookcore.conformance._kit import Kit, Layer

# isort: split
import paddle  # after the backend, whose error for a missing framework says how to install it
from paddle import nn, static
from paddle.distributed.auto_parallel.static.cluster import Cluster
from paddle.distributed.fleet import auto

_TRACED = (
    "The Engine traces one loss into a static program, so a scenario's Python cannot run in it."
)
_ONE_LOOP = "The Engine has one loop, with one network and one optimizer."
_OWN_CHECKS = "The Engine checks its own arguments, with Paddle's errors."


@contextmanager
def static_mode() -> Iterator[None]:
    """What `FLAGS_enable_pir_api=0` and `paddle.enable_static()` do, for a while."""
    was_dynamic = paddle.in_dynamic_mode()
    paddle.enable_static()
    try:
        with paddle.pir_utils.OldIrGuard():
            yield
    finally:
        if was_dynamic:
            paddle.disable_static()


def cpu_engine(network: Any, loss: Any, optimizer: Any, *metrics: Any) -> Any:
    """An Engine starts on a CPU if it is given a cluster."""
    cluster = Cluster()
    cluster.gen_default_config_cluster(node_count=1, device_count=1)
    return auto.Engine(network, loss, optimizer, list(metrics), cluster=cluster)


def _starting_at(values: Any) -> Any:
    return paddle.ParamAttr(initializer=nn.initializer.Assign(np.asarray(values, "float32")))


class _Dot(nn.Layer):  # type: ignore[misc]
    def __init__(self, initial: Sequence[float]) -> None:
        super().__init__()
        self.w = self.create_parameter([len(initial)], _starting_at(initial))

    def forward(self, x: Any) -> Any:
        return nn.functional.linear(
            x, paddle.reshape(self.w, [-1, 1])
        )  # these programs have no sum


class _Tanh(nn.Layer):  # type: ignore[misc]
    def forward(self, x: Any) -> Any:
        return paddle.stanh(x, 1.0, 1.0)  # Paddle's own tanh needs PIR


def _mlp(layers: Sequence[Layer], dropout: float, batchnorm: bool) -> Any:
    parts = [nn.BatchNorm1D(len(layers[0][0]))] if batchnorm else []
    for matrix, bias in layers:
        linear = nn.Linear(*matrix.shape, _starting_at(matrix), _starting_at(bias))
        parts += [linear, _Tanh(), nn.Dropout(dropout)]
    return nn.Sequential(*parts[:-2])


def _in_programs(build: Callable[[], Any], *widths: int) -> Any:
    """A network with programs of its own, and the widths of its input and its label."""

    with static_mode(), static.program_guard(*(programs := (static.Program(), static.Program()))):
        network = build()
    network.programs, network.widths = programs, widths
    return network


class _OneBatch(paddle.io.Dataset):  # type: ignore[misc]
    def __len__(self) -> int:
        return 1


class _Callback(HookCallback):
    """Uses the scenario's trainer, and its batches, for which an Engine has no argument."""

    def __init__(self, trainer: EngineTrainer, data: Sequence[Any], **options: Any) -> None:
        super().__init__(**options)
        self._given, self._data = trainer, data

    def _trainer_for_engine(self, task: str, callbacks: list[Any]) -> EngineTrainer:
        return self._given

    def _join_engine(self, call: _private_engine.Call, others: list[Any]) -> EngineCall:
        receiver = super()._join_engine(call, others)
        receiver.data, receiver.val_data = self._data
        return receiver


def _in_static_mode(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        with static_mode():
            return method(*arguments, **options)

    return call


class _Trainer(EngineTrainer):
    """`fit` and `evaluate` call those of the Engine."""

    @_in_static_mode
    def __init__(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> None:
        if options.get("step_fn") or options.get("compile") or not hasattr(model, "programs"):
            raise UnsupportedError(_ONE_LOOP)
        if not isinstance(optimizer, paddle.optimizer.Optimizer):
            raise UnsupportedError(_OWN_CHECKS)
        if loss_fn not in (mean_output, squared_error) or options.pop("eval_fn", None):
            raise UnsupportedError(_TRACED)

        def loss(output: Any, *label: Any) -> Any:
            return loss_fn(lambda _: output, (None, *label))

        specs = [
            static.InputSpec([None, it], "float32", f"in{at}") for at, it in enumerate(model.widths)
        ]
        with static.program_guard(*model.programs):
            self._host = cpu_engine(model, loss, optimizer)
            self._host.prepare(specs[:1], specs[1:], mode="train")
        self._is_in_host = False
        options.update(eval_fn=loss_fn, hooks=options.get("hooks", ()))
        super().__init__(self._host, optimizer, **options)

    def _through_host(
        self, task: str, data: Sequence[Any], own: dict[str, Any], **more: Any
    ) -> Any:
        if task != "fit" or data[1] is not None:
            _private_engine.prepare(self._host, "eval")
        was_in_host, self._is_in_host = self._is_in_host, True
        try:
            call = getattr(self._host, task)
            return call(_OneBatch(), verbose=0, callbacks=[_Callback(self, data, **own)], **more)
        finally:
            self._is_in_host = was_in_host

    @_in_static_mode
    def fit(
        self,
        train_data: Any,
        val_data: Any = None,
        *,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        resume: Any = "auto",
        prefetch: int = 0,
    ) -> History:
        if prefetch:
            raise UnsupportedError("The host reads the data itself, so there is no prefetch.")
        limits = [it for it in (max_epochs, max_iters) if it is not None]
        if train_data is None or not (limits and all(type(it) is int and it > 0 for it in limits)):
            raise UnsupportedError(_OWN_CHECKS)
        self._has_epochs = max_epochs is not None
        own = {"resume": resume, "max_iters": max_iters}
        self._through_host("fit", (train_data, val_data), own, epochs=max_epochs or 1)
        return self.history

    @_in_static_mode
    def evaluate(
        self, data: Any, *, name: str = "val", seed: int | None = None
    ) -> dict[str, float]:
        if self.task is not None or seed is not None:  # as for any user of HookCallback
            return super().evaluate(data, name=name, seed=seed)
        logs = self._through_host("evaluate", (data, None), {"eval_name": name})
        return {f"{name}/{key}": it for key, it in logs.items() if isinstance(it, float)}

    @property
    def model(self) -> Any:
        raise UnsupportedError(_TRACED)

    @model.setter
    def model(self, model: Any) -> None:
        raise UnsupportedError(_TRACED)

    def drive(self, *arguments: Any, **options: Any) -> Driver:
        if not self._is_in_host:
            raise UnsupportedError(_ONE_LOOP)
        if "max_epochs" in options and not self._has_epochs:
            options["max_epochs"] = None
        return super().drive(*arguments, **options)

    def add_optimizer(self, name: str, *arguments: Any, **options: Any) -> None:
        if self.optimizer is not None:
            raise UnsupportedError(_ONE_LOOP)
        super().add_optimizer(name, *arguments, **options)


class PaddleEngineKit(Kit):
    name = "paddle-engine"

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer:
        trainer: BaseTrainer = _Trainer(model, optimizer, loss_fn, **options)
        return trainer

    def dot(self, initial: Sequence[float]) -> Any:
        return _in_programs(lambda: _Dot(initial), len(initial))

    def mlp(self, layers: Sequence[Layer], *, dropout: float = 0.0, batchnorm: bool = False) -> Any:
        widths = len(layers[0][0]), len(layers[-1][1])
        return _in_programs(lambda: _mlp(layers, dropout, batchnorm), *widths)

    def group(self, **models: Any) -> NoReturn:
        raise UnsupportedError(_ONE_LOOP)

    @_in_static_mode
    def optimizer(self, model: Any, kind: str, lr: float) -> Any:
        if kind == "adamw":
            return paddle.optimizer.AdamW(lr, weight_decay=0.01)
        return (paddle.optimizer.Momentum if kind == "momentum" else paddle.optimizer.SGD)(lr)

    def halving_scheduler(self, optimizer: Any, lr: float) -> Any:
        return paddle.optimizer.lr.ExponentialDecay(lr, 0.5)

    @_in_static_mode
    def plain_loop(
        self, model: Any, optimizer: Any, loss_fn: Callable[..., Any], batches: Iterable[Any]
    ) -> list[float]:
        if loss_fn is not squared_error:
            raise UnsupportedError(_TRACED)
        with static.program_guard(*model.programs):
            inputs = [
                static.data(name, [None, it]) for name, it in zip("xy", model.widths, strict=True)
            ]
            optimizer.minimize(loss := loss_fn(model, inputs))
        executor, (program, start) = static.Executor(), model.programs
        executor.run(start)
        return [float(executor.run(program, {"x": x, "y": y}, [loss])[0]) for x, y in batches]

    def tensor(self, array: Any) -> Any:
        return np.array(array)

    def modes(self, model: Any) -> NoReturn:
        raise UnsupportedError(_TRACED)

    def freeze_batchnorm(self, model: Any) -> NoReturn:
        raise UnsupportedError(_TRACED)

    def read_weights(self, checkpoint: Any) -> dict[str, Any]:
        return dict(paddle.load(str(checkpoint / "model.pdparams"), return_numpy=True))
