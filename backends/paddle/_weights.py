"""The model's tensors, modes and moving average."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import paddle

from hookcore._eager.average import EagerAverage
from hookcore._eager.model import EagerWeights
from hookcore.backends.paddle import _private
from hookcore.backends.paddle._tensors import PaddleTensors
from hookcore.engine import Average

_COMPLEX = (paddle.complex64, paddle.complex128)


def _is_statistic(name: str, parameter: Any) -> bool:
    """Paddle's normalisation layers keep their running statistics as frozen parameters."""
    return bool(parameter.stop_gradient) and name.rpartition(".")[2] in ("_mean", "_variance")


class PaddleWeights(EagerWeights):
    def __init__(self, model: Any, tensors: PaddleTensors) -> None:
        self.wrapper = model if isinstance(model, paddle.DataParallel) else None
        self.root = model if self.wrapper is None else _private.wrapped_layer(model)
        if tensors.device != "cpu" or not all(it.place.is_cpu_place() for it in model.parameters()):
            self.root.to(tensors.device)
        super().__init__(model, tensors)
        self._saved_buffers = sorted(self.tensors().keys() - self.parameter_names())

    def tensors(self) -> dict[str, Any]:
        return dict(self.root.state_dict())

    def load(self, values: Mapping[str, Any]) -> None:
        current = self.tensors()
        for name, value in values.items():
            self._tensors.copy_into(current[name], value)

    def parameters(self) -> dict[str, Any]:
        return dict(self.root.named_parameters())

    def named_parameters(self) -> dict[str, Any]:
        own = {id(it) for name, it in self.root.named_parameters() if not _is_statistic(name, it)}
        return {name: tensor for name, tensor in self.tensors().items() if id(tensor) in own}

    def parameter_names(self) -> set[str]:
        return set(self.named_parameters())

    def is_trainable(self, parameter: Any) -> bool:
        return not parameter.stop_gradient

    def freeze(self, parameter: Any, is_frozen: bool) -> None:
        if is_frozen:
            parameter.clear_gradient(False)
        parameter.stop_gradient = is_frozen

    def named_modules(self) -> dict[str, Any]:
        return dict(self.root.named_sublayers(include_self=True))

    def switch(self, module: Any, training: bool) -> None:
        super().switch(module, training)
        if module is not self.model:  # each layer's call also sets a flag for the whole process
            _private.set_tracer_mode(training=self.model.training)

    def has_own_modes(self) -> bool:
        base = paddle.nn.Layer
        return any(
            type(it).train is not base.train or type(it).eval is not base.eval
            for it in self.modules()
        )

    def replace_buffer(self, name: str, value: Any) -> None:
        parent, _, own = name.rpartition(".")
        layer = self.named_modules()[parent]
        if hasattr(layer, own):
            delattr(layer, own)
        layer.register_buffer(
            own, None if value is None else value.to(self._tensors.device).clone()
        )

    def buffers(self) -> dict[str, Any]:
        statistics = {k: it for k, it in self.root.named_parameters() if _is_statistic(k, it)}
        named = self.root.named_buffers()
        return statistics | {k: it for k, it in named if it is not None and _private.has_memory(it)}

    def modules(self) -> Iterable[Any]:
        return self.model.sublayers(include_self=True)  # type: ignore[no-any-return]

    def without_gradients(self) -> AbstractContextManager[Any]:
        return paddle.no_grad()  # type: ignore[no-any-return]

    def has_statistics(self) -> bool:
        return any(_private.momentum_of(it) is not None for it in self.modules())

    @contextmanager
    def averaging_statistics(self) -> Iterator[None]:
        calls: Counter[int] = Counter()

        def count(layer: Any, _: Any) -> None:
            calls[id(layer)] += 1
            _private.set_momentum(layer, 1 - 1 / calls[id(layer)])

        with ExitStack() as undo:
            for layer in self.modules():
                if layer.training and (momentum := _private.momentum_of(layer)) is not None:
                    undo.callback(_private.set_momentum, layer, momentum)
                    undo.callback(layer.register_forward_pre_hook(count).remove)
            yield

    def agree_on_buffers(self) -> None:
        if not self._saved_buffers:
            return
        saved = self.tensors()
        buffers = [saved[name] for name in self._saved_buffers]
        with paddle.no_grad():
            for dtype in dict.fromkeys(it.dtype for it in buffers):  # one message for each
                alike = [it for it in buffers if it.dtype == dtype]
                joined = paddle.concat([it.flatten() for it in alike])
                paddle.distributed.broadcast(joined, 0)
                for buffer, part in zip(
                    alike, joined.split([it.size for it in alike]), strict=True
                ):
                    paddle.assign(part.reshape(buffer.shape), buffer)

    def copy_from_main(self) -> None:
        for tensor in self.tensors().values() if self.wrapper is None else ():
            if not (getattr(tensor, "no_sync", False) or getattr(tensor, "is_distributed", False)):
                paddle.distributed.broadcast(tensor.detach(), 0)

    def average(self, *, include_buffers: bool) -> Average:
        return _PaddleAverage(self, self._tensors, include_buffers)


class _PaddleAverage(EagerAverage):
    def to_float32(self, tensor: Any) -> Any:
        return tensor if tensor.dtype == paddle.float64 else tensor.astype("float32")

    def blend(self, averages: list[Any], weights: list[Any], decay: float) -> None:
        with paddle.no_grad():
            shares = {it: paddle.full([], 1 - decay, it) for it in {it.dtype for it in averages}}
            for average, weight in zip(averages, weights, strict=True):
                target = weight.astype(average.dtype) if self.widens else weight
                if average.dtype in _COMPLEX:  # for which there is no lerp
                    paddle.assign(average + (target - average) * (1 - decay), average)
                else:
                    average.lerp_(target, shares[average.dtype])
