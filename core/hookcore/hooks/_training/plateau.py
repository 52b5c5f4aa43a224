from __future__ import annotations

import logging
from typing import Any

from hookcore import BaseTrainer, MonitorHook
from hookcore.checks import real_number, whole_number

_log = logging.getLogger("hookcore")


class ReduceLrOnPlateauHook(MonitorHook):
    """Reduces the learning rate when a metric stops improving. The reduction multiplies any
    learning-rate schedule.

    Args:
        monitor: The metric, such as "val/loss".
        mode: "min" or "max": whether a lower or a higher value is better.
        factor: What each reduction multiplies the learning rate by.
        patience: Reduce after this many values in a row without improvement.
        min_delta: By how much a value must beat the best to count as an improvement.
        cooldown: How many values after a reduction do not count against the patience.
        min_lr: No reduction takes the first parameter group's base learning rate below this.
        strict: Raise an error as soon as the metric is missing when it is expected.

    Example:
        ```python
        hook = ReduceLrOnPlateauHook("val/loss", "min", factor=0.5, patience=2)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=10)
        ```
    """

    def __init__(
        self,
        monitor: str,
        mode: str | None = None,
        factor: float = 0.1,
        patience: int = 10,
        min_delta: float = 0.0,
        cooldown: int = 0,
        min_lr: float = 0.0,
        *,
        strict: bool = True,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta, strict=strict, priority=priority, name=name)
        self.factor = real_number(f"{self.name}'s factor", factor, above=0, below=1)
        self.patience = whole_number(f"{self.name}'s patience", patience, minimum=0)
        self.cooldown = whole_number(f"{self.name}'s cooldown", cooldown, minimum=0)
        self.min_lr = real_number(f"{self.name}'s min_lr", min_lr, minimum=0)
        self._reduction, self._cooling = 1.0, 0

    def after_init(self, trainer: BaseTrainer) -> None:
        if self.min_lr:
            trainer.set_base_lrs(trainer.get_base_lrs())  # raises if the rate is hidden

    def before_run(self, trainer: BaseTrainer) -> None:
        super().before_run(trainer)
        if trainer.task == "fit":
            self._reduction, self._cooling = 1.0, 0
            trainer.set_lr_factor(self, 1.0)

    def after_resume(self, trainer: BaseTrainer) -> None:
        trainer.set_lr_factor(self, self._reduction)

    def on_value(self, trainer: BaseTrainer, value: float, improved: bool) -> None:
        if self._cooling:
            self._cooling, self.wait = self._cooling - 1, 0
        elif not improved and self.wait >= self.patience:
            floor = self.min_lr and self.min_lr / (trainer.get_base_lrs()[0] or self.min_lr)
            self._reduction = min(self._reduction, max(self._reduction * self.factor, floor))
            self._cooling, self.wait = self.cooldown, 0
            trainer.set_lr_factor(self, self._reduction)
            if trainer.is_main:
                _log.info(
                    "%s has stopped improving: the learning rate is now multiplied by %g.",
                    self.monitor,
                    self._reduction,
                )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "reduction": self._reduction, "cooling": self._cooling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._reduction, self._cooling = state["reduction"], state["cooling"]
