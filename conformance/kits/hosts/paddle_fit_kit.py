"""Runs the scenarios through paddle.Model, with `HookCallback`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from types import MappingProxyType
from typing import Any

from hookcore._data.sources import unwrapped
from hookcore.backends.paddle import HookCallback
from hookcore.conformance._kit import NotTested
from hookcore.conformance.kits.backends.paddle_kit import PaddleKit
from hookcore.conformance.kits.hosts.script import Script
from hookcore.hosts import length_of, patched

# isort: split
import paddle  # after the backend, whose error for a missing framework says how to install it


class PaddleScript(Script):
    _eval_name = "test"
    _given: dict[str, Any]

    def callback_for(self, **options: Any) -> HookCallback:
        """With other options than before, only a new one will do."""
        if self.callback is None or options != self._given:
            if self.callback is not None and not self.callback_options.get("work_dir"):
                raise NotTested("HookCallback keeps its options, so each fit must have the same.")
            self._given = options
            common = {
                "seed": self.given_seed,
                "eval_name": self._eval_name,
                **self.callback_options,
            }
            self.callback = HookCallback(self.given_hooks, **common, **options)
        callback: HookCallback = self.callback
        return callback

    def evaluates_in_host(self, data: Any, name: str) -> bool:
        """If the callback has another name for the host's evaluation, its trainer evaluates."""
        if isinstance(data, Mapping):
            raise NotTested("The host takes one set of data for an evaluation.")
        if self.callback is None:
            self._eval_name = name
            self.callback_for()
        elif name != self._eval_name:
            self.trainer.evaluate(data, name=name)
            return False
        return True


class _Network(paddle.nn.Layer):  # type: ignore[misc]
    """A scenario's function takes the model and the whole batch, and `Model` takes a network and
    a loss. So a `step` runs in here, within the host's DataParallel."""

    def __init__(self, script: Script) -> None:
        super().__init__()
        own = ("_parameters", "_buffers", "_sub_layers", "_non_persistable_buffer_names_set")
        parts = {it: vars(script.network)[it] for it in own} | script.methods_of_the_network()
        self.__dict__.update(parts, script=script, step=None)
        self.is_awaited = False

    def forward(self, first: Any) -> Any:
        trainer = self.script.trainer
        is_paddles = self.is_awaited or trainer.mode == "val" or trainer.task == "predict"
        self.is_awaited = False
        return self.step(first) if is_paddles and self.step else self.script.network(first)


class _Model(paddle.Model):  # type: ignore[misc]
    def train_batch(self, *arguments: Any) -> Any:
        self.network.is_awaited = True  # any other call in training is a hook's
        return super().train_batch(*arguments)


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


class _ModelScript(PaddleScript):
    _losses: list[Any]
    _iter: tuple[int, int] | None
    _done: int

    @cached_property
    def host(self) -> Any:
        optimizer, self._outputs = self.given_optimizer, _Outputs()
        if self.scheduler is not None:
            optimizer.set_lr_scheduler(self.scheduler)
        if self.update_options.clip_norm:
            vars(optimizer)["_grad_clip"] = paddle.nn.ClipGradByGlobalNorm(
                self.update_options.clip_norm
            )
        host = _Model(_Network(self))
        host.prepare(optimizer, lambda *_: self._losses, self._outputs)
        return host

    def _step(self, first: Any) -> Any:
        trainer = self.trainer
        if trainer.mode == "train":  # a window's batches come in order
            self._done = self._done + 1 if self._iter == (trainer.epoch, trainer.inner_iter) else 0
            self._done %= len(trainer.batches)
            self._iter = trainer.epoch, trainer.inner_iter
        outputs = self.outputs_on(
            trainer.batches[self._done * (trainer.mode == "train")], trainer.mode
        )
        self._outputs.take(outputs)
        self._losses = [outputs["loss"]] if "loss" in outputs else []
        if trainer.mode != "train":
            return first
        # Paddle adds the gradients of a window up, so a script divides them.
        loss, count = outputs["loss"], len(trainer.batches)
        self._losses = [loss if count == 1 else loss.detach() + (loss - loss.detach()) / count]
        return self._losses[0]

    def _for_a_pass(self, data: Any) -> Any:
        if self.plain.world_size > 1 and isinstance(data, paddle.io.DataLoader):
            raise NotTested("paddle.Model divides and pads a loader for an evaluation itself.")
        return data if self.plain.world_size == 1 else self.share_of(data)

    def _stepping(self, step: Any) -> AbstractContextManager[object]:
        self._iter, self._done = None, 0
        return patched(self.host.network, "step", step)

    def _call(self, task: str, *data: Any, step: Any = None, **options: Any) -> None:
        with self._stepping(step or self._step):
            getattr(self.host, task)(*data, verbose=0, callbacks=[self.callback], **options)

    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, resume: Any) -> None:
        if isinstance(val, Mapping):
            raise NotTested("The host takes one set of data for an evaluation.")
        options = {} if resume == "auto" else {"resume": resume}
        window = self.update_options.accumulate
        is_simple = (
            not epochs
            and window == 1
            and length_of(unwrapped(train))
            and self.plain.world_size == 1
        )
        self.callback_for(**options, **({"max_iters": iters} if iters and not is_simple else {}))
        limits = {"epochs": epochs or iters, "num_iters": iters if is_simple else None}
        self._call("fit", train, self._for_a_pass(val), accumulate_grad_batches=window, **limits)

    def evaluate_in_host(self, data: Any, name: str) -> None:
        with self._stepping(self._step):
            is_for_the_host = self.evaluates_in_host(data, name)
        if is_for_the_host:
            self._call("evaluate", self._for_a_pass(data))

    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> None:
        self.callback = self.callback or self.callback_for()
        self._call(
            "predict",
            self._for_a_pass(data),
            step=lambda _: paddle.utils.flatten(fn(self.trainer.batch)),
        )


class PaddleFitKit(PaddleKit):
    name = "paddle-fit"
    host_owns = frozenset(["update", "modes"])  # it puts every layer in training mode
    untested = MappingProxyType(
        {
            "whole_sets.containers_are_counted_in_samples": "paddle.Model takes only tensors.",
            "checkpoint_files.a_failed_background_write_is_raised_and_keeps_the_one_before": (
                "It needs the trainer's writer before the host has built the trainer."
            ),
        }
    )

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> Any:
        if options.get("precision", "fp32") != "fp32":
            raise NotTested("Paddle's mixed precision needs a GPU.")
        return _ModelScript(self, model, optimizer, loss_fn, **options)
