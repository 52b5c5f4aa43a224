from __future__ import annotations

from typing import Any

from hookcore import BaseTrainer, MonitorHook
from hookcore.checks import warn, whole_number


class EarlyStopHook(MonitorHook):
    """Early stopping: ends the run when a metric stops improving. A stopped run stays stopped when
    it is resumed.

    Args:
        monitor: The metric, such as "val/loss".
        mode: "min" or "max": whether a lower or a higher value is better.
        patience: Stop after this many values in a row without improvement. Raising it lets a
            stopped run continue.
        min_delta: By how much a value must beat the best to count as an improvement.
        restore_best: Load the best weights into the model whenever the run ends normally, with or
            without an early stop. The last checkpoint keeps the last weights.
        strict: Raise an error as soon as the metric is missing when it is expected.

    Example:
        ```python
        hook = EarlyStopHook("val/loss", "min", patience=3, restore_best=True)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=20)
        ```
    """

    same_on_all_ranks = True

    def __init__(
        self,
        monitor: str,
        mode: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        restore_best: bool = False,
        *,
        strict: bool = True,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta, strict=strict, priority=priority, name=name)
        self.patience = whole_number(f"{self.name}'s patience", patience, minimum=0)
        self.restore_best = self.needs_weights = restore_best
        self._best_weights: dict[str, Any] | None = None

    def before_run(self, trainer: BaseTrainer) -> None:
        super().before_run(trainer)
        if trainer.task == "fit":
            self._best_weights = None

    def after_resume(self, trainer: BaseTrainer) -> None:
        if self.restore_best and self.best is not None and self._best_weights is None:
            if trainer.is_main:
                warn(
                    f"The saved run had no restore_best, so {self.name} lacks the weights of its "
                    f"best {self.monitor} ({self.best:g}) and starts afresh."
                )
            self.best, self.wait = None, 0
        self._stop_if_out_of_patience(trainer)

    def on_value(self, trainer: BaseTrainer, value: float, improved: bool) -> None:
        if improved:
            # A base model that checkpoints leave out must not get into them this way.
            self._best_weights = trainer.get_weights(saved_only=True) if self.restore_best else None
        self._stop_if_out_of_patience(trainer)

    def after_run(self, trainer: BaseTrainer) -> None:
        super().after_run(trainer)
        is_finished = trainer.task == "fit" and not trainer.is_paused
        if is_finished and self.restore_best and self._best_weights is not None:
            # What has been thawed since the best score was then still the base model's.
            trainer.set_weights(trainer.base_weights() | self._best_weights)

    def _stop_if_out_of_patience(self, trainer: BaseTrainer) -> None:
        if self.wait >= max(self.patience, 1):
            trainer.request_stop(
                f"{self.name}: {self.monitor} has not improved {self.wait} times in a row "
                f"(best: {self.best})"
            )

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "best weights": self._best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._best_weights = state["best weights"] if self.follows_the_same(state) else None
