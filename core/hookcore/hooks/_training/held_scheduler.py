"""A scheduler that `LrHook(by="manual")` only saves."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hookcore import BaseTrainer, ConfigError, UnsupportedError

if TYPE_CHECKING:
    from hookcore.engine import Scheduler


def held(trainer: BaseTrainer, scheduler: Any) -> Scheduler:
    """Since another hook steps it, it may need a metric, or be a wrapper without a `step`."""
    if trainer.backend == "jax" and not hasattr(scheduler, "state_dict"):
        raise UnsupportedError(
            "An optax schedule is a function of the step, which no hook can step."
        )
    needs_metric = any("Plateau" in it.__name__ for it in type(scheduler).__mro__)
    if scheduler is None or (hasattr(type(scheduler), "step") and not needs_metric):
        if (adapted := trainer.adapt_scheduler(scheduler)) is not None:
            return adapted
    elif hasattr(scheduler, "state_dict"):
        return trainer.adapt_scheduler(scheduler, saves_only=True) or _AsItIs(scheduler)
    raise ConfigError(
        'LrHook(by="manual") holds a scheduler that another hook steps, so it needs scheduler=..., '
        f"an object with a state_dict, not {scheduler!r:.100}."
    )


class _AsItIs:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def step(self) -> None:
        self._scheduler.step()

    def state_dict(self) -> Any:
        return self._scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        scheduler = self._scheduler
        (getattr(scheduler, "load_state_dict", None) or scheduler.set_state_dict)(dict(state))
