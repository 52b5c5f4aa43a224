"""hookcore's hooks as one callback of paddle.Model or of the auto-parallel Engine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle.callbacks import Callback, LRScheduler

from hookcore import BaseTrainer, ConfigError, Driver, Every, Hook, UnsupportedError
from hookcore.backends.paddle import _private
from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.backends.paddle._hosts.engine import _private as _private_engine
from hookcore.backends.paddle._hosts.engine.loop import EngineCall
from hookcore.backends.paddle._hosts.model.loop import ModelCall, length_of, loss_on
from hookcore.backends.paddle._hosts.trainer import CallbackSteps, EngineTrainer, ModelTrainer
from hookcore.checks import whole_number
from hookcore.hooks import LrHook


class HookCallback(Callback):  # type: ignore[misc]
    """Runs hooks inside `fit`, `evaluate` and `predict` of a `paddle.Model` or an `Engine`::

        model.fit(train, val, epochs=20, callbacks=[HookCallback(hooks, work_dir="runs/a")])

    `epochs` is a total, so a finished run goes on only when it is raised.

    Args:
        hooks: Hook instances.
        work_dir: Where logs and checkpoints go. Without it nothing is written.
        resume: As in `Trainer.fit`.
        max_iters: A limit in updates, besides `fit`'s own.
        eval_name: The prefix of the metrics of `Model.evaluate`. In `fit` it is always "val".
        default_hooks: As in `Trainer`.
        seed: As in `Trainer`.
        time_hooks: As in `Trainer`.
    """

    def __init__(
        self,
        hooks: Iterable[Hook] = (),
        *,
        work_dir: str | os.PathLike[str] | None = None,
        resume: str | os.PathLike[str] | bool = "auto",
        max_iters: int | None = None,
        eval_name: str = "val",
        default_hooks: bool = True,
        seed: int | None = None,
        time_hooks: bool = False,
    ) -> None:
        super().__init__()
        if isinstance(hooks, str | dict) or not isinstance(hooks, Iterable):
            raise ConfigError(f"hooks must be a list of hooks, not {hooks!r}. Write [...].")
        self._options: dict[str, Any] = {
            "hooks": list(hooks),
            "work_dir": work_dir,
            "default_hooks": default_hooks,
            "seed": seed,
            "time_hooks": time_hooks,
        }
        self._resume, self._eval_name = resume, eval_name
        self._max_iters = None if max_iters is None else whole_number("max_iters", max_iters)
        self._trainer: ModelTrainer | None = None
        self._built_for: tuple[Any, ...] = ()

    @property
    def trainer(self) -> BaseTrainer:
        """What the hooks get, with `history`, `metrics` and `stop_reason`."""
        if self._trainer is None:
            raise ConfigError("HookCallback has a trainer only once it has been used in a call.")
        return self._trainer

    def set_params(self, params: dict[str, Any]) -> None:
        """Paddle calls this once, just before the first event of a call."""
        self.params = params
        in_engine = not isinstance(self.model, paddle.Model) and _private_engine.is_engine(
            self.model
        )
        call: Any = (_private_engine if in_engine else _private_fit).call_in_progress(self.model)
        if call is None:
            raise ConfigError("Pass HookCallback in the callbacks of fit, evaluate or predict.")
        if not (in_engine or paddle.in_dynamic_mode()):
            raise UnsupportedError("HookCallback needs dynamic mode: call paddle.disable_static().")
        others = [it for it in call.callbacks if it is not self]
        if len(others) + 1 != len(list(call.callbacks)) or _any(others, HookCallback):
            raise ConfigError("A call takes one HookCallback. Give it all the hooks.")
        if self._trainer is not None and self._trainer.task is not None:
            raise ConfigError(
                f"This HookCallback is already running in {self._trainer.task}. Leave it out of "
                f"the inner {call.task}, or use trainer.evaluate from a hook."
            )
        receiver = (self._join_engine if in_engine else self._join_model)(call, others)
        _private_fit.take_events(call.callbacks, receiver.receive)

    def _join_model(self, call: _private_fit.Call, others: list[Any]) -> ModelCall:
        trainer = self._trainer_for(call.task, others)
        if call.task == "fit":
            others = _without_second_stepper(others, trainer)
            # Paddle's other intervals start at epoch 0, which no `Every` describes.
            trainer.default_evaluation.every = Every("1 epoch") if call.eval_freq == 1 else None
        follows = trainer.follows_eval_freq
        trainer.model_call = receiver = ModelCall(
            self.model,
            call,
            others,
            trainer,
            lambda evaluate: self._drive(trainer, call, others, evaluate),
            eval_freq=call.eval_freq if follows else None,
            eval_name=self._eval_name,
        )
        return receiver

    def _trainer_for(self, task: str, callbacks: list[Any]) -> ModelTrainer:
        model, optimizer = self.model, _private_fit.optimizer_of(self.model)
        if task == "fit" and (optimizer is None or not _private_fit.loss_of(model)):
            raise ConfigError("fit needs an optimizer and a loss. Call model.prepare first.")
        key = (model, model.network, optimizer, _stepped_by(callbacks))
        compared = len(key) if task == "fit" else -1  # only fit steps the scheduler
        if self._trainer is None or key[:compared] != self._built_for[:compared]:
            self._trainer = ModelTrainer(
                model.network,
                optimizer,
                eval_fn=lambda _, batch: loss_on(model, batch),
                stepped_by=key[-1],
                **self._options,
            )
            self._built_for = key
        return self._trainer

    def _drive(
        self,
        trainer: ModelTrainer,
        call: _private_fit.Call,
        callbacks: list[Any],
        evaluate: Callable[[], object] | None,
    ) -> Driver:
        if call.task != "fit":
            return trainer.drive(task=call.task)
        trainer.model_state.model, trainer.model_state.callbacks = self.model, callbacks
        accumulate = whole_number("accumulate_grad_batches", call.accumulate)
        trainer.count_windows_of(accumulate)
        max_epochs, max_iters = self.params["epochs"], self._max_iters
        if (batches := _private_fit.take_num_iters(self.model)) is not None:
            length = length_of(call.train_data)
            epochs, rest = divmod(batches, length) if length else (0, batches)
            updates = epochs * -(-(length or 0) // accumulate) + -(-rest // accumulate)
            max_epochs = None if length else max_epochs  # as in Paddle, which then ignores epochs
            max_iters = min(updates, max_iters or updates)
        return trainer.drive(
            call.val_data,
            train_data=call.train_data,
            max_epochs=max_epochs,
            max_iters=max_iters,
            resume=self._resume,
            evaluate=evaluate,
        )

    def _join_engine(self, call: _private_engine.Call, others: list[Any]) -> EngineCall:
        trainer = self._trainer_for_engine(call.task, others)
        if call.task == "fit":
            others = _without_second_stepper(others, trainer)
            trainer.default_evaluation.every = Every(call.variables["valid_freq"], "epoch")
        trainer.model_call = receiver = EngineCall(
            self.model,
            call,
            others,
            trainer,
            eval_name=self._eval_name,
            max_epochs=self.params["epochs"],
            max_iters=self._max_iters,
            resume=self._resume,
        )
        return receiver

    def _trainer_for_engine(self, task: str, callbacks: list[Any]) -> EngineTrainer:
        engine = self.model
        key = (engine, _private_engine.program_of(engine, "train"), _stepped_by(callbacks))
        compared = len(key) if task == "fit" else 1
        if (
            isinstance(self._trainer, EngineTrainer)
            and key[:compared] == self._built_for[:compared]
        ):
            return self._trainer
        self._trainer = trainer = EngineTrainer(
            engine,
            _private_fit.optimizer_of(engine),
            eval_fn=engine.run,
            stepped_by=key[-1],
            **self._options,
        )
        self._built_for = key
        return trainer


def _refuse_event(self: HookCallback, *arguments: Any) -> None:
    raise ConfigError("Pass HookCallback in the callbacks of fit, evaluate or predict.")


# Those calls send their events to a `ModelCall` or an `EngineCall`, so none should arrive here.
for _event in vars(Callback):
    if _event.startswith("on_"):
        setattr(HookCallback, _event, _refuse_event)


def _any(things: Iterable[Any], kind: type) -> bool:
    return any(isinstance(it, kind) for it in things)


def _stepped_by(callbacks: list[Any]) -> str | None:
    """When Paddle's callback, which `Model` always adds, would step the optimizer's scheduler."""
    stepper: Any = next((it for it in callbacks if isinstance(it, LRScheduler)), None)
    if type(stepper) not in _private_engine.STOCK_STEPPERS:
        return None
    return "iter" if stepper.by_step else "epoch" if stepper.by_epoch else None


def _without_second_stepper(callbacks: list[Any], trainer: BaseTrainer) -> list[Any]:
    """Leave out Paddle's `LRScheduler` callback if a hook does its work."""
    owner = next((it for it in trainer.hooks if it.owns == LrHook.owns), None)
    if owner is None or isinstance(owner, CallbackSteps):
        return callbacks
    steppers = [it for it in callbacks if isinstance(it, LRScheduler)]
    for stepper in steppers if _private.owned_scheduler(trainer.optimizer) else ():
        by_epoch = stepper.by_epoch and getattr(owner, "by", "epoch") != "epoch"
        if type(stepper) not in _private_engine.STOCK_STEPPERS or by_epoch:
            raise ConfigError(
                f"The scheduler has two owners: {owner.name} and the callback "
                f'{type(stepper).__name__}. Keep one; LrHook(by="epoch") steps once an epoch.'
            )
    return [it for it in callbacks if type(it) not in _private_engine.STOCK_STEPPERS]
