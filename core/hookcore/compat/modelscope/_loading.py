"""What the stock hooks share when a configuration names them.

Each class has `as_configured(loading)`, which returns our hooks that do its work on any backend.
It returns the hook itself if that has an option which ours lack.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hookcore import ConfigError, Every, hooks
from hookcore._config.documents import located
from hookcore.compat._stock import Options
from hookcore.compat.modelscope._mapped import WARMUPS, ByBatch, WarmupFactor
from hookcore.schedules import Warmup

UNITS: dict[str | None, str] = {"by_epoch": "epoch", "by_step": "iter"}


def every(count: int, strategy: str | None = "by_step") -> Every | None:
    return Every(count, UNITS[strategy]) if strategy in UNITS and count > 0 else None


@dataclass
class Loading:
    """Several of modelscope's hooks make one of ours, for checkpoints and for the learning rate."""

    document: Any
    scheduler: Any
    hooks: list[Any] = field(default_factory=list)
    saving: dict[str, Any] = field(default_factory=dict)
    """The arguments of our `CheckpointHook`."""
    steps_by: str | None = "epoch"
    """When the scheduler steps: "epoch", "iter", never, or "manual" if a hook does that itself."""
    has_scheduler_hook: bool = False
    warmup: tuple[str, int, float] | None = None
    batches: int = 1
    """In each update."""

    def schedule(self, strategy: str | None, warmup: Any) -> None:
        if self.steps_by != "manual":
            self.steps_by = UNITS.get(strategy)
        if not warmup:
            return
        with located("warmup"):
            options = Options(warmup)
            kind, length = options.choice("type", *WARMUPS), options.take("warmup_iters", "int")
            ratio = options.take("warmup_ratio", "float", 0.1)
            options.finish()
            if Warmup(length, factor=ratio).length:
                self.warmup = kind, length, ratio

    def finish(self) -> list[Any]:
        options: dict[str, Any] = {"keep": None, **self.saving}
        saving = [hooks.CheckpointHook(**options)] if self.saving else []
        return [*self.hooks, *saving, *self._for_the_rate()]

    def _for_the_rate(self) -> list[Any]:
        scheduler, by = self.scheduler, self.steps_by or "epoch"
        if by == "manual":
            return [] if scheduler is None else [hooks.LrHook(scheduler=scheduler, by=by)]
        if self.steps_by is None and scheduler is not None:
            raise ConfigError("It does not step a scheduler, so leave out scheduler=....")
        found: list[Any] = []
        warmup, batches = Warmup(0), self.batches if by == "iter" else 1
        if self.warmup and self.warmup[0] == "LinearWarmup" and batches == 1:
            warmup = Warmup(self.warmup[1], "factor", factor=self.warmup[2], by=by)
        elif self.warmup:
            found.append(WarmupFactor(*self.warmup, batches if by == "iter" else None))
        if scheduler is not None or warmup.length or self.has_scheduler_hook:
            hook = ByBatch(scheduler=scheduler, by=by, warmup=warmup, name="LrHook")
            hook.batches = batches
            found.append(hook)
        return found
