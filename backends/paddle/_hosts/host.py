"""What `paddle.Model` and the auto-parallel Engine have in common as hosts.

They own the update alone: hookcore reads their loaders, and writes its own checkpoints.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from paddle.callbacks import LRScheduler

from hookcore import ConfigError, Every, Hook
from hookcore._data.random_state import RandomState
from hookcore.backends.paddle import _private
from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.backends.paddle._hosts.engine import _private as _private_engine
from hookcore.backends.paddle._hosts.state import ModelState, callback_state, load_callback_state
from hookcore.hooks import EvalHook, LrHook
from hookcore.hosts import Concern, Host, Trainers

Logs = dict[str, Any]


class Options(NamedTuple):
    """Those of `HookCallback` that concern one call."""

    resume: Any
    max_epochs: int | None
    max_iters: int | None
    eval_name: str


class CallbackSteps(Hook):
    """Keeps the default `LrHook` out, where a callback has its own way with the scheduler."""

    owns = LrHook.owns


class PaddleHost(Host):
    """`native` is the `Model` or the Engine, and `callbacks` are the call's others."""

    owns = frozenset([Concern.UPDATE])
    outputs_advice = (
        "Hooks get its loss and its metrics, not the network's output. Give it a "
        "paddle.metric.Metric, or use hookcore's Trainer."
    )

    def __init__(
        self,
        native: Any,
        model: Any,
        task: str,
        callbacks: list[Any],
        trainers: Trainers,
        options: Options,
        built_for: Sequence[Any] = (),
    ) -> None:
        self.native, self._task, self._options = native, task, options
        self._eval_name = "val" if task == "fit" else options.eval_name
        self._stepped_by = _stepped_by(callbacks)
        optimizer = _private_fit.optimizer_of(native)
        self.bridge = trainers.bridge(
            self,
            model,
            [optimizer] * (optimizer is not None),
            is_fit=task == "fit",
            built_for=[self._stepped_by, *built_for],
        )
        self.trainer = self.bridge.trainer
        self._follows_interval = not any(isinstance(it, EvalHook) for it in trainers.hooks)
        self._callbacks = self._without_second_stepper(callbacks) if task == "fit" else callbacks
        self._is_between_steps = False
        """Paddle can evaluate only there."""

    def default_hooks(self, given: Sequence[Any]) -> list[Any]:
        added: list[Hook] = (
            [] if any(isinstance(it, EvalHook) for it in given) else [EvalHook(None)]
        )
        if not any(it.owns == LrHook.owns for it in given):
            added.append(LrHook(by=self._stepped_by) if self._stepped_by else CallbackSteps())
        return added

    def evaluate_for_hook(self) -> dict[str, float] | None:
        """It takes the place of an evaluation by Paddle, and so must get Paddle's metrics too."""
        return self.evaluate() if self._is_between_steps and self.trainer.mode == "train" else None

    def evaluate(self) -> dict[str, float]:
        raise NotImplementedError

    def stop(self) -> None:
        self.native.stop_training = True

    def open_fit(self, train_data: Any, val_data: Any, every: Every | None, **options: Any) -> None:
        """`every` is the host's own interval of evaluation, if an `Every` describes it."""
        state = self.bridge.kept("paddle.Model", ModelState)
        state.model, state.callbacks = self.native, self._callbacks
        for hook in self.trainer.hooks if self._follows_interval else ():
            if isinstance(hook, EvalHook):
                hook.every = every
        own = {"max_epochs": self._options.max_epochs, "max_iters": self._options.max_iters}
        options = {**own, "resume": self._options.resume, **options}
        self.bridge.open_fit(val_data, train_data=train_data, **options)
        if self.native.stop_training:  # a run that a callback has stopped stays stopped
            self._notice_a_stop()
            self.bridge.run.boundary()

    def _tell(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(*arguments)

    def _tell_of_epoch(self) -> None:
        is_resumed = self.bridge.run.finished_iters > 0
        with self._undoing() if is_resumed else nullcontext():
            self._tell("on_epoch_begin", self.trainer.epoch, None)

    @contextmanager
    def _undoing(self) -> Iterator[None]:
        """What callbacks do at an epoch's start to anything that is saved is in the checkpoint."""
        engine, optimizer = self.bridge.engine, self.trainer.optimizer
        weights = {k: engine.tensors.clone(it) for k, it in engine.weights.tensors().items()}
        scheduler, rate = _private.owned_scheduler(optimizer), optimizer.get_lr()
        holders = [*self._callbacks, scheduler]
        states = copy.deepcopy(list(map(callback_state, holders)))
        with RandomState(engine.random).forked():
            yield
        for holder, state in zip(holders, states, strict=True):
            if state:
                load_callback_state(holder, state)
        if scheduler is None and optimizer.get_lr() != rate:
            optimizer.set_lr(rate)
        engine.weights.load(weights)

    def _notice_a_stop(self) -> None:
        if self.trainer.task == "fit" and self.native.stop_training:
            self.trainer.request_stop("a Paddle callback set stop_training")

    def _without_second_stepper(self, callbacks: list[Any]) -> list[Any]:
        """Leave out Paddle's `LRScheduler` callback if a hook does its work."""
        owner = next((it for it in self.trainer.hooks if it.owns == LrHook.owns), None)
        if owner is None or isinstance(owner, CallbackSteps):
            return callbacks
        steppers = [it for it in callbacks if isinstance(it, LRScheduler)]
        for stepper in steppers if _private.owned_scheduler(self.trainer.optimizer) else ():
            by_epoch = stepper.by_epoch and getattr(owner, "by", "epoch") != "epoch"
            if type(stepper) not in _private_engine.STOCK_STEPPERS or by_epoch:
                raise ConfigError(
                    f"The scheduler has two owners: {owner.name} and the callback "
                    f'{type(stepper).__name__}. Keep one; LrHook(by="epoch") steps once an epoch.'
                )
        return [it for it in callbacks if type(it) not in _private_engine.STOCK_STEPPERS]


def _stepped_by(callbacks: list[Any]) -> str | None:
    """When Paddle's callback, which `Model` always adds, would step the optimizer's scheduler."""
    stepper: Any = next((it for it in callbacks if isinstance(it, LRScheduler)), None)
    if type(stepper) not in _private_engine.STOCK_STEPPERS:
        return None
    return "iter" if stepper.by_step else "epoch" if stepper.by_epoch else None
