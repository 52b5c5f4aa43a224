from __future__ import annotations

from hookcore import BaseTrainer, Hook, Priority
from hookcore.tools import parts_of


class DistSamplerHook(Hook):
    """Gives the epoch to the training loader and its samplers and datasets, by `set_epoch`."""

    priority = Priority.VERY_HIGH

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        self._set_epoch(trainer)

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._set_epoch(trainer)

    def _set_epoch(self, trainer: BaseTrainer) -> None:
        for part in parts_of(trainer.train_data):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(trainer.epoch)
