from __future__ import annotations

from hookcore import BaseTrainer, Hook, Priority
from hookcore.tools import parts_of


class DistSamplerHook(Hook):
    """Calls `set_epoch` on the training loader and its samplers and datasets, so that each epoch is
    shuffled differently.

    It is a default hook, so you need to add it only with `default_hooks=False`.

    Example:
        ```python
        hooks = [DistSamplerHook()]
        trainer = Trainer(model, optimizer, loss_fn, hooks=hooks, default_hooks=False)
        trainer.fit(train_loader, max_epochs=3)
        ```
    """

    priority = Priority.VERY_HIGH

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        self._set_epoch(trainer)

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._set_epoch(trainer)

    def _set_epoch(self, trainer: BaseTrainer) -> None:
        for part in parts_of(trainer.train_data):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(trainer.epoch)
