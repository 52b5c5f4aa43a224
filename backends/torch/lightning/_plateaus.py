"""The steps of `ReduceLROnPlateau` that Lightning makes after it has saved a checkpoint."""

from __future__ import annotations

from typing import Any

from hookcore.backends.torch.lightning import _private as private
from hookcore.checks import warn


class Plateaus:
    """Lightning loses such a step in a resume. With a wrapped loader it is made up for."""

    def __init__(self, native: Any) -> None:
        self._native = native
        self.ending_epoch: int | None = None
        """From an epoch's last iteration until Lightning has ended it too."""
        self.owed: dict[int, float | None] = {}
        """By the scheduler's index, what it monitors, if that was known at the save."""

    def pending(self, *, after_batch: bool, has_epochs_metrics: bool) -> dict[int, float | None]:
        native, found = self._native, dict(self.owed)
        counts = {
            "step": private.batch_progress(native).current.ready if after_batch else None,
            "epoch": None if self.ending_epoch is None else self.ending_epoch + 1,
        }
        for at, config in enumerate(native.lr_scheduler_configs):
            count = counts[config.interval]
            is_stepped = config.reduce_on_plateau and native.lightning_module.automatic_optimization
            if is_stepped and count is not None and count % config.frequency == 0:
                is_final = has_epochs_metrics or config.interval == "step"
                is_known = is_final or not self._is_of_training(config.monitor)
                value = native.callback_metrics.get(config.monitor) if is_known else None
                found[at] = None if value is None else float(value)
        return found

    def _is_of_training(self, monitor: str) -> bool:
        results = private.logging_in(self._native, training=True)[0]
        return any(monitor in (it.name, f"{it.name}_epoch") for it in private.all_logged(results))

    def catch_up(self, *, has_evaluated: bool) -> None:
        native, owed, self.owed = self._native, self.owed, {}
        for at, config in enumerate(native.lr_scheduler_configs):
            if at not in owed or not config.reduce_on_plateau:
                continue
            value = owed[at]
            if has_evaluated:
                value = native.callback_metrics.get(config.monitor, value)
            if value is not None:
                native.lightning_module.lr_scheduler_step(config.scheduler, value)
            elif config.strict:
                warn(
                    f"The checkpoint was saved before {config.monitor} was known, so "
                    "ReduceLROnPlateau misses one value, and the run may differ from an "
                    "uninterrupted one. Save at the end of an epoch, or with CheckpointHook."
                )
