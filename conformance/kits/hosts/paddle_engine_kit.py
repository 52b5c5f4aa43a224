"""Runs the scenarios through Paddle's auto-parallel Engine, with `HookCallback`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NoReturn

import numpy as np

from hookcore import ArrayLoader, BaseTrainer
from hookcore.conformance._fixtures import mean_output, squared_error
from hookcore.conformance._kit import Kit, Layer, NotTested
from hookcore.conformance.kits.hosts.paddle_fit_kit import PaddleScript
from hookcore.hooks import LrHook

# isort: split
import paddle  # after the backend, whose error for a missing framework says how to install it
from paddle import nn, static
from paddle.distributed.auto_parallel.static.cluster import Cluster
from paddle.distributed.fleet import auto

_TRACED = (
    "The Engine traces one loss into a static program, so a scenario's Python cannot run in it."
)
_HAS_EPOCHS = "It needs a run without a limit in epochs, and the Engine always has one."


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


class _Batches(paddle.io.Dataset):  # type: ignore[misc]
    """For the Engine's own loader, with a batch size of 1 and `_first` to collate."""

    def __init__(self, data: Any) -> None:
        if not isinstance(data, list | ArrayLoader):
            raise NotTested("The Engine builds its own loader, from a dataset with a length.")
        self.batches = [list(it) if isinstance(it, tuple | list) else [it] for it in data]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Any:
        return self.batches[index]


def _first(batches: list[Any]) -> Any:
    return batches[0]


def _in_static_mode(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        with static_mode():
            return method(*arguments, **options)

    return call


class _EngineScript(PaddleScript):
    @_in_static_mode
    def __init__(self, kit: Kit, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> None:
        if loss_fn not in (mean_output, squared_error) or options.get("eval_fn"):
            raise NotTested(_TRACED)
        super().__init__(kit, model, optimizer, loss_fn, **options)
        if self.update_options.accumulate > 1 or self.given_precision != "fp32":
            raise NotTested("The Engine's gradient merging and mixed precision need a GPU.")
        if self.update_options.clip_norm:
            raise NotTested("The kit's Engine does not clip.")
        if self.scheduler is not None:  # a static optimizer takes one only when it is built
            self.given_hooks.append(LrHook(scheduler=self.scheduler))

        def loss(output: Any, *label: Any) -> Any:
            return loss_fn(lambda _: output, (None, *label))

        specs = [
            static.InputSpec([None, it], "float32", f"in{at}") for at, it in enumerate(model.widths)
        ]
        with static.program_guard(*model.programs):
            self.host = cpu_engine(model, loss, optimizer)
            for mode in ("train", "eval"):
                self.host.prepare(specs[:1], specs[1:], mode=mode)

    @_in_static_mode
    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, resume: Any) -> None:
        options = ({} if resume == "auto" else {"resume": resume}) | (
            {"max_iters": iters} if iters else {}
        )
        self.host.fit(
            _Batches(train),
            1,
            epochs=epochs or iters,
            valid_data=None if val is None else _Batches(val),
            valid_sample_split=1,
            collate_fn=_first,
            callbacks=[self.callback_for(**options)],
            verbose=0,
        )

    @_in_static_mode
    def evaluate_in_host(self, data: Any, name: str) -> None:
        if self.evaluates_in_host(data, name):
            self.host.evaluate(
                _Batches(data), 1, collate_fn=_first, callbacks=[self.callback], verbose=0
            )

    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> NoReturn:
        raise NotTested(_TRACED)

    @property
    def model(self) -> NoReturn:
        raise NotTested(_TRACED)


class PaddleEngineKit(Kit):
    name = "paddle-engine"
    host_owns = frozenset(["update", "modes"])
    untested = MappingProxyType(
        {
            "data": "The Engine builds its own loader, which never shuffles.",
            "dialects.cpu_stages_and_counters": _HAS_EPOCHS,
            "dialects.scepter_stages_and_counters": _HAS_EPOCHS,
            "looking_in.diff_finds_a_stray_draw_by_the_model": _TRACED,
            "probes.tensors_are_written_as_they_were_when_offered": _TRACED,
            "updates.a_hook_can_change_batch_and_weights": _TRACED,
        }
    )

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> Any:
        return _EngineScript(self, model, optimizer, loss_fn, **options)

    def plain_trainer(self, model: Any, optimizer: Any) -> BaseTrainer:
        raise NotTested("Only a callback that has run can reach the Engine's variables.")

    def dot(self, initial: Sequence[float]) -> Any:
        return _in_programs(lambda: _Dot(initial), len(initial))

    def mlp(self, layers: Sequence[Layer], *, dropout: float = 0.0, batchnorm: bool = False) -> Any:
        widths = len(layers[0][0]), len(layers[-1][1])
        return _in_programs(lambda: _mlp(layers, dropout, batchnorm), *widths)

    def group(self, **models: Any) -> NoReturn:
        raise NotTested("The kit builds each network in a static program of its own.")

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
            raise NotTested(_TRACED)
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
        raise NotTested(_TRACED)

    def freeze_batchnorm(self, model: Any) -> NoReturn:
        raise NotTested(_TRACED)

    def read_weights(self, checkpoint: Any) -> dict[str, Any]:
        return dict(paddle.load(str(checkpoint / "model.pdparams"), return_numpy=True))
