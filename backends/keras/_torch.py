"""Keras on PyTorch, where a step changes the variables in place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import keras
import ml_dtypes
import numpy as np
import torch

from hookcore import UnsupportedError
from hookcore._data.batches import map_batch
from hookcore.backends.keras import _private
from hookcore.backends.keras._backend import (
    Backend,
    Logs,
    Outputs,
    Replacement,
    Update,
    WithVariables,
    allowing_no_gradient,
    listeners,
    outputs_from,
    replaced,
    scaled_rates,
    unusual_step,
)
from hookcore.backends.torch._profiler import TorchProfiler
from hookcore.backends.torch._tensors import TorchTensors, from_numpy
from hookcore.engine import Profiler


class _Tensors(WithVariables, TorchTensors):
    pass


class TorchBackend(Backend):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        device, is_wide = keras.ops.zeros(()).device, keras.config.floatx() == "float64"
        self.tensors = _Tensors(device, keeps_float64=is_wide)
        self._noted: dict[str, Any] = {}
        self._reviews = 0

    def begin_call(self, optimizers: Sequence[Any]) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise UnsupportedError(
                "HookCallback runs in Keras on one process, and torch.distributed has been "
                "started. On several, use hookcore's Trainer."
            )
        model, note = self.model, self._noted.__setitem__
        of_model = model.compute_loss

        def compute_loss(
            x: Any = None, y: Any = None, y_pred: Any = None, *arguments: Any, **options: Any
        ) -> Any:
            note("y_pred", y_pred)  # earlier than compute_metrics, and so in time for the update
            return of_model(x, y, y_pred, *arguments, **options)

        self._listeners = [*listeners(model, note), (model, "compute_loss", compute_loss)]
        apart: Any = torch.compiler.disable if model.jit_compile else lambda it: it
        self._appliers = [(it, "apply", apart(partial(self._apply, it.apply))) for it in optimizers]

    def train(self, batch: Any, update: Update) -> tuple[Logs, Outputs]:
        replacements: list[Replacement] = self._listeners
        if update.review or update.frozen or update.factor() is not None:
            self._update, self._reviews = update, 0
            replacements = [*replacements, *self._appliers]
        with replaced(replacements):
            self._noted.clear()
            logs = self.model.train_function([batch])
        if update.review and not self._reviews:
            raise unusual_step("apply")
        return logs, self._outputs(update.wants_predictions)

    def _apply(self, apply: Any, grads: Any, trainable_variables: Any = None) -> None:
        update = self._update
        variables = list(trainable_variables or _private.trained_by(apply.__self__))
        pairs = zip(grads, variables, strict=True)
        wanted: Any = [None if id(variable) in update.frozen else it for it, variable in pairs]
        if update.review:
            if self._reviews:
                raise unusual_step("apply")
            self._reviews = 1
            wanted = update.review(wanted, variables, self._outputs(update.wants_predictions))
        if wanted is None or all(it is None for it in wanted):
            return
        is_meant = bool(update.frozen or update.review)
        with (
            replaced(scaled_rates(update.scheduled, update.factor())),
            allowing_no_gradient(wanted, is_meant=is_meant),
        ):
            apply(wanted, variables)

    def test(self, batch: Any) -> tuple[Logs, Outputs]:
        with replaced(self._listeners):
            self._noted.clear()
            logs = self.model.test_function([batch])
        return logs, self._outputs(True)

    def _outputs(self, with_predictions: bool) -> Outputs:
        outputs = outputs_from(self._noted, with_predictions=with_predictions)
        return {name: map_batch(_detached, it) for name, it in outputs.items()}

    def predict(self, batch: Any) -> Any:
        return self.model.predict_function([batch])

    def blend(self, averages: list[Any], weights: list[Any], decay: float) -> list[Any]:
        for average, weight in zip(averages, weights, strict=True):
            average.lerp_(weight.detach().to(average.dtype), 1 - decay)
        return averages

    def to_host(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return np.asarray(tensor)
        tensor = tensor.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    def from_host(self, array: Any) -> Any:
        return from_numpy(array).bfloat16() if array.dtype.name == "bfloat16" else from_numpy(array)

    def profiler(self, folder: Path) -> Profiler:
        return TorchProfiler(folder, 0)

    def set_training(self, is_training: bool) -> None:
        self.model.train(is_training)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(it, it.training) for it in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes:
                module.training = mode


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
