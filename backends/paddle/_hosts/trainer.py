"""What hooks get as `trainer` inside paddle.Model and the auto-parallel Engine."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

from hookcore import Hook, UnsupportedError, UpdateOptions
from hookcore.backends.paddle._hosts.engine.static import StaticEngine
from hookcore.backends.paddle._hosts.state import ModelState
from hookcore.backends.paddle._trainer import Trainer
from hookcore.engine import Engine, EngineOptions
from hookcore.hooks import EvalHook, LrHook


class _Call(Protocol):
    """The `ModelCall` or `EngineCall` in progress."""

    def can_evaluate(self) -> bool: ...
    def evaluate_val_data(self) -> dict[str, float]: ...


class ModelTrainer(Trainer):
    """What hooks get as `trainer` inside paddle.Model."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        *,
        hooks: Iterable[Hook],
        default_hooks: bool = True,
        stepped_by: str | None = "iter",
        **options: Any,
    ) -> None:
        """`stepped_by` says when the default `LrHook` steps; None leaves that to a callback."""
        self.default_evaluation = EvalHook(None)
        self.model_call: _Call | None = None
        if isinstance(hooks, Iterable) and not isinstance(hooks, str | dict):
            hooks = list(hooks)
            self.follows_eval_freq = not any(isinstance(it, EvalHook) for it in hooks)
            if default_hooks and self.follows_eval_freq:
                hooks.append(self.default_evaluation)
            if default_hooks and not any(getattr(it, "owns", None) == LrHook.owns for it in hooks):
                hooks.append(LrHook(by=stepped_by) if stepped_by else CallbackSteps())
        super().__init__(
            model, optimizer, None, hooks=hooks, default_hooks=default_hooks, **options
        )
        self.model_state = ModelState()
        self.register_state("paddle.Model", self.model_state, per_rank=True)

    def configure_update(self, options: UpdateOptions) -> None:
        if options != UpdateOptions():
            raise UnsupportedError(
                "paddle.Model makes the update itself, so BackwardHook's options cannot apply. Use "
                "fit's accumulate_grad_batches and the optimizer's grad_clip, or the Trainer."
            )

    def evaluate(
        self, data: Any, *, name: str = "val", seed: int | None = None
    ) -> dict[str, float]:
        """A hook that evaluates `val_data` takes the place of an evaluation by Paddle, and so
        must get Paddle's metrics too."""
        call, is_usual = self.model_call, data is self.val_data and (name, seed) == ("val", None)
        if self.task == "fit" and is_usual and call is not None and call.can_evaluate():
            return call.evaluate_val_data()
        return super().evaluate(data, name=name, seed=seed)

    def _check_can_train(self, call: str) -> None:
        raise UnsupportedError(
            "Paddle's loop makes the updates, so dry_run, find_lr and replay need the Trainer."
        )

    def count_windows_of(self, batches: int) -> None:
        super().configure_update(UpdateOptions(accumulate=batches))


class CallbackSteps(Hook):
    """Keeps the default `LrHook` out, where a callback has its own way with the scheduler."""

    owns = LrHook.owns


class EngineTrainer(ModelTrainer):
    """Its `model` argument is the Engine; `trainer.model` is the network."""

    has_asked_for_eval = False

    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        self.static = StaticEngine(model, options)
        return self.static

    def configure_update(self, options: UpdateOptions) -> None:
        if options != UpdateOptions():
            raise UnsupportedError(
                "The Engine makes the update itself, so BackwardHook's options cannot apply. Use "
                "its strategy and the optimizer's grad_clip, or the Trainer."
            )

    def request_eval(self) -> None:
        self.has_asked_for_eval = True
        super().request_eval()
