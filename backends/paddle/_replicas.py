"""DataParallel over an optimizer's parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle

from hookcore import ConfigError
from hookcore._eager.replicas import Replicas
from hookcore.backends.paddle import _private


class _Holder(paddle.nn.Layer):  # type: ignore[misc]
    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class PaddleReplicas(Replicas):
    def wrap(self, parameters: list[Any]) -> Any:
        for layer in self._weights.modules():
            if _private.is_sparse_embedding(layer) and id(layer.weight) in self._held_ids:
                raise ConfigError(
                    "Paddle's sparse gradients cannot be weighted over ranks. Build the embedding "
                    "with sparse=False."
                )
        wrapper = paddle.DataParallel(_private.holding(_Holder(), parameters))
        _private.keep_reducer_alive(wrapper, parameters)
        return wrapper

    def new_parameter(self, size: int) -> Any:
        zeros = paddle.nn.initializer.Constant(0.0)
        return paddle.create_parameter([size], "float32", default_initializer=zeros)

    def on_gradient(self, parameter: Any, call: Callable[[], None]) -> None:
        _private.after_accumulation(parameter, call)

    def is_trainable(self, parameter: Any) -> bool:
        return not parameter.stop_gradient

    def set_trainable(self, parameter: Any, trainable: bool) -> None:
        parameter.stop_gradient = not trainable

    def drop_gradient(self, parameter: Any) -> None:
        parameter.clear_gradient(False)

    def broadcast(self, tensors: list[Any]) -> None:
        for tensor in filter(is_replicated, tensors):
            paddle.distributed.broadcast(tensor.detach(), 0)


def is_replicated(tensor: Any) -> bool:
    """Paddle marks what each rank has for itself, such as an expert, with `no_sync`."""
    return not getattr(tensor, "no_sync", False)
