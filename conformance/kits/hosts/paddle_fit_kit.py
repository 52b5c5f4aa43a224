"""Runs the scenarios through paddle.Model, with `HookCallback`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from hookcore import BaseTrainer, Driver, History, UnsupportedError
from hookcore._contracts.arguments import declared_arguments
from hookcore._trainer import call_model
from hookcore.backends.paddle._hosts.callback import HookCallback
from hookcore.backends.paddle._hosts.trainer import ModelTrainer
from hookcore.conformance.kits.backends.paddle_kit import PaddleKit

# isort: split
import paddle  # after the backend, whose error for a missing framework says how to install it

_NO_LIMIT = sys.maxsize
_ONE_UPDATE = "paddle.Model has one loop, with one optimizer and one uncompiled loss."
_OWN_MODES = "paddle.Model puts every layer in training mode before each batch."
_OWN_CHECKS = "paddle.Model checks its own arguments and its own loss, with Paddle's errors."


class _Network(paddle.nn.Layer):  # type: ignore[misc]
    """A scenario's function takes the model and the whole batch, and `Model` takes a network
    and a loss. So the network passes its input on, and the loss does the work."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.predict: Callable[[], Any] | None = None

    def forward(self, first: Any) -> Any:
        return first if self.predict is None else self.predict()


class _Outputs(paddle.metric.Metric):  # type: ignore[misc]
    """Reports what the function returned besides the loss, batch by batch, as `Accuracy` does."""

    def __init__(self) -> None:
        self._latest: dict[str, Any] = {}

    def take(self, outputs: Mapping[str, Any]) -> None:
        self._latest = {name: it for name, it in outputs.items() if name != "loss"}

    def name(self) -> list[str]:
        return list(self._latest)

    def compute(self, *arguments: Any) -> list[Any]:
        return []

    def update(self) -> list[Any]:
        return list(self._latest.values())

    def accumulate(self) -> list[None]:
        return [None] * len(self._latest)

    def reset(self) -> None:
        return None


class _Callback(HookCallback):
    """Uses a trainer that exists already, because scenarios hold one before they call `fit`."""

    def __init__(self, trainer: ModelTrainer, **options: Any) -> None:
        super().__init__(**options)
        self._trainer = trainer

    def _trainer_for(self, task: str, callbacks: list[Any]) -> ModelTrainer:
        assert self._trainer is not None
        return self._trainer


class _FitTrainer(ModelTrainer):
    """`fit`, `evaluate` and `predict` call those of paddle.Model."""

    def __init__(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> None:
        if options.get("step_fn") or options.get("compile") or isinstance(optimizer, list):
            raise UnsupportedError(_ONE_UPDATE)
        self._functions = {"train": loss_fn, "val": options.get("eval_fn") or loss_fn}
        if not all(it is None or callable(it) for it in self._functions.values()):
            raise UnsupportedError(_OWN_CHECKS)
        self._is_in_model = False
        options.update(eval_fn=self._functions["val"], hooks=options.get("hooks", ()))
        super().__init__(model, optimizer, **options)
        self._network, self._outputs = _Network(model), _Outputs()
        self._paddle_model = paddle.Model(self._network)
        self._paddle_model.prepare(optimizer, self._loss, self._outputs)

    def _loss(self, *flat_batch: Any) -> list[Any]:
        known = {"train": self.mode == "train", "values": dict(self.values)}
        function = self._functions[self.mode]
        result = function(
            self.model, self.batch, **{it: known[it] for it in declared_arguments(function)}
        )
        outputs = result if isinstance(result, Mapping) else {"loss": result}
        self._outputs.take(outputs)
        if self.mode == "val" and "loss" not in outputs:
            return []
        loss = outputs.get("loss")
        is_scalar = isinstance(loss, paddle.Tensor) and loss.size == 1
        if not is_scalar or (self.mode == "train" and loss.stop_gradient):  # type: ignore[union-attr]
            raise UnsupportedError(_OWN_CHECKS)
        return [loss]

    def _through_model(self, task: str, *data: Any, callback: dict[str, Any], **more: Any) -> Any:
        callbacks = [_Callback(self, **callback)]
        was_in_model, self._is_in_model = self._is_in_model, True
        try:
            return getattr(self._paddle_model, task)(*data, verbose=0, callbacks=callbacks, **more)
        finally:
            self._is_in_model = was_in_model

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
        is_valid = limits and all(type(it) is int and it > 0 for it in limits)
        needed = (train_data, self._functions["train"], self.optimizer)
        if not is_valid or any(it is None for it in needed):
            raise UnsupportedError(_OWN_CHECKS)
        self._through_model(
            "fit",
            train_data,
            val_data,
            epochs=max_epochs or _NO_LIMIT,
            num_iters=None if max_epochs else max_iters,
            callback={"resume": resume, "max_iters": max_iters},
        )
        return self.history

    def evaluate(
        self, data: Any, *, name: str = "val", seed: int | None = None
    ) -> dict[str, float]:
        if self.task is not None or seed is not None:  # as for any user of HookCallback
            return super().evaluate(data, name=name, seed=seed)
        if self._functions["val"] is None:
            raise UnsupportedError(_OWN_CHECKS)
        logs = self._through_model("evaluate", data, callback={"eval_name": name})
        means = {key: it[0] if key == "loss" and it else it for key, it in logs.items()}
        # What hooks have logged is not among Paddle's results.
        names = [it for it in self.metrics.names() if it.startswith(f"{name}/")]
        own = {f"{name}/{key}": it for key, it in means.items() if isinstance(it, float)}
        return {it: self.metrics.latest(it) for it in names} | own

    def predict(
        self,
        data: Any,
        fn: Callable[..., Any] | None = None,
        *,
        seed: int | None = None,
        keep: bool = True,
    ) -> list[Any]:
        if self.task is not None or seed is not None:
            return super().predict(data, fn, seed=seed, keep=keep)
        structures = []

        def predict_batch() -> Any:
            structures.append((fn or call_model)(self.model, self.batch))
            return paddle.utils.flatten(structures[-1])

        self._network.predict = predict_batch
        try:
            columns = self._through_model("predict", data, callback={})
        finally:
            self._network.predict = None
        return [
            paddle.utils.pack_sequence_as(structure, list(arrays))
            for structure, arrays in zip(structures, zip(*columns, strict=True), strict=True)
            if keep
        ]

    def drive(self, *arguments: Any, **options: Any) -> Driver:
        if not self._is_in_model:
            raise UnsupportedError(_ONE_UPDATE)
        if options.get("max_epochs") == _NO_LIMIT:
            options["max_epochs"] = None
        return super().drive(*arguments, **options)

    def add_optimizer(self, name: str, *arguments: Any, **options: Any) -> None:
        if self.optimizer is not None:
            raise UnsupportedError(_ONE_UPDATE)
        super().add_optimizer(name, *arguments, **options)


class PaddleFitKit(PaddleKit):
    name = "paddle-fit"
    out_of_scope: ClassVar[Mapping[str, str]] = {
        "fine_tuning.a_loaded_model_trains_*": _OWN_MODES,
        "whole_sets.containers_*": "paddle.Model takes only tensors in its batches.",
        "whole_sets.a_batch_of_no_weight_*": "paddle.Model gives a batch no weight.",
        "whole_sets.several_sets_*": "paddle.Model takes one validation set.",
    }

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer:
        return _FitTrainer(model, optimizer, loss_fn, **options)

    def freeze_batchnorm(self, model: Any) -> None:
        raise UnsupportedError(_OWN_MODES)

    def rank_environment(self, rank: int, world_size: int, ports: Sequence[int]) -> dict[str, str]:
        raise UnsupportedError(
            "On several processes paddle.Model must run the forward pass itself, so it cannot "
            "take a scenario's loss_fn. HookCallback has its own tests there."
        )
