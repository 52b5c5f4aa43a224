from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hookcore import BaseTrainer, ConfigError, Hook, Priority
from hookcore.checks import one_of, real_number
from hookcore.hooks._training.held_scheduler import held
from hookcore.schedules import Schedule, Warmup

if TYPE_CHECKING:
    from hookcore.engine import Scheduler

_SCHEDULING_STAGES = ("before_train_epoch", "before_train_iter")


class LrHook(Hook):
    """Applies a learning-rate schedule and warm-up. It sets the learning rate before each update,
    and skipped updates do not advance the schedule.

    Without options, it steps a Paddle optimizer's own scheduler, if there is one.

    Args:
        factor: A function `factor(t)` that multiplies each parameter group's base learning rate.
            `hookcore.schedules` has the usual ones.
        scheduler: One of the framework's own learning-rate schedulers, instead of `factor`; or a
            list of them, for a list of optimizers.
        by: What `t` counts, and when `scheduler` steps: "iter" or "epoch". With "manual" the
            scheduler is only saved and restored, and another hook must step it.
        warmup: The number of updates over which the learning rate rises linearly, or a `Warmup`.
        base_lr: Use this base learning rate instead of the optimizer's, also after a resume.

    Example:
        ```python
        from hookcore.schedules import cosine

        hook = LrHook(factor=cosine(), warmup=10)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.VERY_HIGH
    owns = "the learning rate"

    def __init__(
        self,
        *,
        factor: Callable[[int], float] | None = None,
        scheduler: Any = None,
        by: str = "iter",
        warmup: int | Warmup = 0,
        base_lr: float | None = None,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        if factor is not None and not callable(factor):
            raise ConfigError(f"{self.name}'s factor must be a function of t, not {factor!r}.")
        self.factor, self.scheduler = factor, scheduler
        self.by = one_of(f"{self.name}'s by", by, ("iter", "epoch", "manual"))
        self.warmup = warmup if isinstance(warmup, Warmup) else Warmup(warmup)
        self.base_lr = None if base_lr is None else real_number("base_lr", base_lr, minimum=0)
        self._scheduler: Scheduler | None = None
        self._factor = factor
        self._stepped = self._shift = 0
        self._pace: int | None = None
        self._saved_pace: int | None = None
        self._warmup_ends: list[list[float]] | None = None
        self._own_ends: list[list[float]] | None = None
        """As this script's settings give them, which count in place of the saved ones."""
        if by == "manual" and self.warmup.length:
            raise ConfigError(
                f'With by="manual" another hook sets the learning rate, so {self.name} takes no '
                "warmup."
            )
        if scheduler is not None:
            self._refuse_a_second_owner("the scheduler")

    def _refuse_a_second_owner(self, other: str) -> None:
        for option in ("factor", "base_lr"):
            if getattr(self, option) is not None:
                raise ConfigError(
                    f"The learning rate has two owners: {self.name}'s {option} and {other}. "
                    "Keep one of them; warmup works with either."
                )

    def after_init(self, trainer: BaseTrainer) -> None:
        self._own_ends = None
        adapt = held if self.by == "manual" else BaseTrainer.adapt_scheduler
        self._scheduler = adapt(trainer, self.scheduler)
        if self._scheduler is not None:
            self._refuse_a_second_owner("the optimizer's own scheduler")
        if self._warms_by_rates():
            trainer.set_base_lrs(trainer.get_base_lrs())  # raises if the rate cannot be set

    def get_triggered_stages(self) -> list[str]:
        is_idle = self._scheduler is None and self.factor is None and not self.warmup.length
        return [
            stage
            for stage in super().get_triggered_stages()
            if not (is_idle and stage in _SCHEDULING_STAGES)
            or getattr(type(self), stage) is not getattr(LrHook, stage)
        ]

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task != "fit":
            return
        self._stepped, self._warmup_ends, self._factor = 0, None, self.factor
        self._shift, self._pace, self._saved_pace = 0, None, None
        if isinstance(self.factor, Schedule):
            if self.by == "iter" and self.factor.total is None and trainer.max_iters is None:
                self._pace = trainer.iters_per_epoch
            self._factor = self.factor.over(self._run_length(trainer))
            self._factor(0)  # raises now if the length is unknown
        self._override_base(trainer)
        if self._warms_by_rates() and self._own_ends is None:  # before the scheduler has moved
            self._own_ends = self._rates_at_warmup_ends(trainer)

    def after_resume(self, trainer: BaseTrainer) -> None:
        if self._pace and self._saved_pace:
            # A length in epochs is now another number of updates: keep the place along it.
            t = trainer.updates - self._shift
            self._shift = trainer.updates - t * self._pace // self._saved_pace
        self._override_base(trainer)
        if "before_train_iter" not in self.get_triggered_stages() and trainer.optimizer is not None:
            trainer.set_lr_factor(self, None)  # the saved run may have had a schedule

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        self._set_rate(trainer)

    def before_train_iter(self, trainer: BaseTrainer) -> None:
        self._set_rate(trainer)

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":  # leave the scheduler where a plain loop would
            self._step_to(trainer.updates if self.by == "iter" else trainer.finished_epochs)

    def _set_rate(self, trainer: BaseTrainer) -> None:
        t = trainer.updates if self.by == "iter" else trainer.epoch
        warmup = self.warmup
        warmed = trainer.updates if warmup.by == "iter" else trainer.epoch
        if warmed < warmup.length and self._warms_by_rates() and self._warmup_ends is None:
            self._warmup_ends = self._rates_at_warmup_ends(trainer)
        self._step_to(t)
        if warmed < warmup.length:
            trainer.set_lr_factor(self, self._warmup_factor(trainer, t, warmed))
        elif self._factor is not None or warmup.length:
            trainer.set_lr_factor(self, self._scheduled(t))

    def _step_to(self, t: int) -> None:
        while self._scheduler is not None and self.by != "manual" and self._stepped < t:
            self._scheduler.step()
            self._stepped += 1

    def _scheduled(self, t: int) -> float:
        factor = 1.0 if self._factor is None else float(self._factor(t - self._shift))
        if not 0 <= factor < math.inf:
            raise ConfigError(f"{self.name}'s factor({t}) is {factor}; it must be 0 or more.")
        return factor

    def _warmup_factor(self, trainer: BaseTrainer, t: int, warmed: int) -> float | list[float]:
        warmup = self.warmup
        a = warmed / warmup.length
        if self._warmup_ends is not None:
            starts, ends = self._warmup_ends
            groups = zip(starts, ends, trainer.get_base_lrs(), strict=False)
            return [(start * (1 - a) + end * a) / now if now else 0.0 for start, end, now in groups]
        if warmup.mode == "auto":
            return warmup.factor * (1 - a) + self._scheduled(self._warmup_end(trainer)) * a
        if warmup.mode == "factor":
            return self._scheduled(t) * (warmup.factor * (1 - a) + a)
        return self._scheduled(t) * (warmed + 1) / warmup.length

    def _warms_by_rates(self) -> bool:
        """Whether the warm-up is a line between two rates, which no one factor describes."""
        mode = self.warmup.mode if self.warmup.length else None
        return mode == "fix" or (mode == "auto" and self._scheduler is not None)

    def _rates_at_warmup_ends(self, trainer: BaseTrainer) -> list[list[float]]:
        base = trainer.get_base_lrs()
        if self.warmup.mode == "fix" or self._scheduler is None:
            return [[self.warmup.init_lr] * len(base), base]
        # Run the scheduler ahead to see where the warm-up must arrive, and put it back.
        state = copy.deepcopy(self._scheduler.state_dict())
        with warnings.catch_warnings(action="ignore"):
            for _ in range(self._warmup_end(trainer) - self._stepped):
                self._scheduler.step()
        ends = trainer.get_base_lrs()
        self._scheduler.load_state_dict(state)
        trainer.set_base_lrs(base)
        return [[rate * self.warmup.factor for rate in base], ends]

    def _warmup_end(self, trainer: BaseTrainer) -> int:
        """The warm-up's length in the schedule's unit."""
        if self.warmup.by == self.by:
            return self.warmup.length
        if trainer.iters_per_epoch is None:
            raise ConfigError(
                f'{self.name}: an "auto" warm-up by {self.warmup.by} with a schedule by {self.by} '
                "needs data that has a length."
            )
        if self.by == "epoch":
            return self.warmup.length // trainer.iters_per_epoch
        return self.warmup.length * trainer.iters_per_epoch

    def _run_length(self, trainer: BaseTrainer) -> int | None:
        if self.by == "iter":
            return trainer.total_iters
        if trainer.total_iters and trainer.iters_per_epoch:
            return -(-trainer.total_iters // trainer.iters_per_epoch)
        return trainer.max_epochs

    def _override_base(self, trainer: BaseTrainer) -> None:
        if self.base_lr is not None:
            trainer.set_base_lrs(self.base_lr)

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._scheduler
        return {
            "stepped": self._stepped,
            "pace": [self._pace, self._shift],
            "warmup ends": self._warmup_ends,
            "own ends": self._own_ends,
            "scheduler": None if scheduler is None else scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._pace:
            self._saved_pace, self._shift = state.get("pace", [None, 0])
        self._warmup_ends = state["warmup ends"] if self._warms_by_rates() else None
        if (
            self._warmup_ends is not None
            and state.get("own ends", self._own_ends) != self._own_ends
        ):
            self._warmup_ends = self._own_ends
        if self._scheduler is not None and state["scheduler"] is not None:
            self._stepped = state["stepped"]
            self._scheduler.load_state_dict(state["scheduler"])
