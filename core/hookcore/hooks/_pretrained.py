"""What the hooks for models with Hugging Face's methods share."""

from __future__ import annotations

from typing import Any

from hookcore import BaseTrainer, ConfigError, UnsupportedError
from hookcore.hooks._training.ema import ModelEmaHook

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule")


def check_model(trainer: BaseTrainer, method: str, hook_name: str) -> None:
    """Before training."""
    model_with(method, trainer.model, hook_name)
    if trainer.host and trainer.host.has_static_model:
        raise UnsupportedError(
            f"{hook_name} cannot call {method}: the model in {trainer.host.name} holds no values. "
            "Use paddle.Model or the Paddle Trainer."
        )


def model_with(method: str, model: Any, hook_name: str) -> Any:
    """`model` without its parallel and compiled wrappers. It must have `method`."""
    while any(it.__name__ in _WRAPPERS for it in type(model).__mro__):
        model = next(iter(model.children()))
    if not callable(getattr(model, method, None)):
        raise ConfigError(
            f"{hook_name} needs a model with the method {method}, as those of transformers and "
            f"peft have, and {type(model).__name__} has none. Add it, or leave the hook out."
        )
    return model


def scored_weights(trainer: BaseTrainer) -> dict[str, Any]:
    """The averages that an evaluation would now use in the place of the model's weights."""
    averaging = (it for it in trainer.hooks if isinstance(it, ModelEmaHook))
    return {name: it for hook in averaging for name, it in hook.evaluated_weights(trainer).items()}
