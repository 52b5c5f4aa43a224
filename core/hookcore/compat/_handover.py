"""Handing a dialect's hooks what they own, or find, in their own system."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hookcore import BaseTrainer, ConfigError, Hook, UnsupportedError, UpdateOptions
from hookcore._data.outputs import named_outputs
from hookcore._eager.model import EagerEngine
from hookcore._run.run import run_of

FOR_THE_UPDATE = (
    "For a hook that makes the update itself, build the Trainer with "
    "step_fn=hookcore.compat.forward_only(loss_fn)."
)
FOR_THE_SCHEDULER = 'For a hook that steps the scheduler, pass LrHook(scheduler=..., by="manual").'
PROVIDES = "__hookcore_provides__"
"""A hook's attribute with what the dialects' trainers and solvers are to have."""


def forward_only(loss_fn: Callable[..., Any]) -> Callable[[BaseTrainer], Any]:
    """Return a `step_fn` that only calls `loss_fn`, and leaves the loss with its graph.

    A dialect's hook then calls `backward` and steps the optimizer, as in its own system. An
    iteration is one batch. It needs PyTorch or Paddle.
    """
    if not callable(loss_fn):
        raise ConfigError(f"forward_only takes the loss function, not {loss_fn!r}.")
    return _Forward(loss_fn)


class _Forward:
    def __init__(self, loss_fn: Callable[..., Any]) -> None:
        self._loss_fn = loss_fn
        self._was_used: bool | None = None
        """Whether a loss has been through a backward pass; None before there is one."""

    def __call__(self, trainer: BaseTrainer) -> dict[str, Any]:
        engine = _checked_engine(trainer)
        if self._was_used is False:
            raise ConfigError(
                "No hook has called backward on forward_only's loss, so nothing would be trained. "
                "Add the hook that makes the update, or leave out forward_only."
            )
        forward = engine.at_precision(engine.with_arguments(self._loss_fn, train=True))
        result = forward(trainer.model, trainer.batch)
        outputs = named_outputs(result, engine.tensors, training=True)
        if not self._was_used:
            self._was_used = False
            for value in filter(has_graph, outputs.values()):
                value.register_hook(self._notice_backward)
        return outputs

    def _notice_backward(self, gradient: Any) -> None:
        self._was_used = True


def _checked_engine(trainer: BaseTrainer) -> EagerEngine:
    state = run_of(trainer).state
    if not isinstance(state.engine, EagerEngine):
        raise UnsupportedError(
            f"A {trainer.backend} loss has no graph for a hook to call backward on. Leave the "
            "update to the trainer."
        )
    if state.optimizers.options != UpdateOptions() or trainer.precision == "fp16":
        raise ConfigError(
            "With forward_only a hook makes the update, so BackwardHook's options and the loss "
            'scaling of precision="fp16" would not apply. Leave them to that hook.'
        )
    wrapped = ("no_sync", "set_requires_gradient_sync")
    if trainer.world_size > 1 and not any(hasattr(trainer.model, it) for it in wrapped):
        raise ConfigError(
            "With forward_only nothing would average the gradients over the ranks. Wrap the model "
            "in DistributedDataParallel or DataParallel."
        )
    return state.engine


def has_graph(value: Any) -> bool:
    return bool(getattr(value, "requires_grad", not getattr(value, "stop_gradient", True)))


def trainer_updates(trainer: BaseTrainer) -> bool:
    """Whether the update is made before any hook sees the loss."""
    return not run_of(trainer).updater.has_step_fn


def provide(**attributes: Any) -> Hook:
    """Return a hook that gives the dialects' `trainer` and `solver` these attributes.

    It is for what their own systems build from a configuration, such as modelscope's `cfg` and
    `train_preprocessor`, or scepter's `resume_from` and `run_step_val`.
    """
    hook = Hook(name="provide")
    setattr(hook, PROVIDES, attributes)
    return hook


def provided(trainer: BaseTrainer) -> Mapping[str, Any]:
    """What comes with a loaded configuration's hooks, and over that what `provide` was given."""
    holders = [*(getattr(it, "hook", None) for it in trainer.hooks), *trainer.hooks]
    return {name: it for holder in holders for name, it in getattr(holder, PROVIDES, {}).items()}
