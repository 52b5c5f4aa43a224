from __future__ import annotations

import re

from hookcore import BaseTrainer, ConfigError, Every, NonFiniteError, PeriodicHook, Priority
from hookcore.checks import abridge, nowhere_to_write, whole_number
from hookcore.hooks._files import by_step, export
from hookcore.hooks._training.ema import ModelEmaHook
from hookcore.tools import place_aside


class SafetensorsHook(PeriodicHook):
    """Exports the weights as safetensors files, at an interval and at the end. Each is named
    `safetensors/step-N.safetensors`, and has nothing but the weights.

    Args:
        every: How often to write; None for only at the end.
        keep: How many of the newest files to keep; None for all.
        ema: Write the EMA weights of the trainer's `ModelEmaHook`.
        prefix: The start of the files' names.

    Example:
        ```python
        hook = SafetensorsHook(every="1 epoch", keep=2)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.BELOW_NORMAL  # at the end, before EarlyStopHook restores older weights
    needs_weights = True

    def __init__(
        self,
        every: int | str | Every | None = "1 epoch",
        *,
        keep: int | None = None,
        ema: bool = False,
        prefix: str = "step",
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        if not re.fullmatch(r"\w[\w.-]*", prefix):
            raise ConfigError(f"{self.name}'s prefix must be a plain file name, not {prefix!r}.")
        self.keep = None if keep is None else whole_number(f"{self.name}'s keep", keep)
        self.ema, self.prefix = ema, prefix
        self._written_step: int | None = None
        self._masks: set[str] = set()
        self._has_begun = False

    def after_init(self, trainer: BaseTrainer) -> None:
        if self.ema and _ema_hook(trainer) is None:
            raise ConfigError(f"{self.name}(ema=True) needs a ModelEmaHook among the hooks.")
        for it in trainer.hooks:
            if (
                isinstance(it, SafetensorsHook)
                and it.prefix == self.prefix
                and (it.ema, it.keep) != (self.ema, self.keep)
            ):
                raise ConfigError(
                    f"Two SafetensorsHooks would replace or delete each other's files "
                    f'{self.prefix}-N.safetensors. Give one its own prefix, as in prefix="ema".'
                )

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            if trainer.work_dir is None:
                raise nowhere_to_write(self.name)
            self._written_step, self._has_begun = None, False
            # An attention mask may hold infinities from the start.
            self._masks = set() if self.keep is None else _nonfinite(trainer)

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._written_step = None
        self._set_later_files_aside(trainer)

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        if not self._has_begun:  # at step 0, all are an earlier run's
            self._set_later_files_aside(trainer)
        super().before_train_epoch(trainer)

    def _set_later_files_aside(self, trainer: BaseTrainer) -> None:
        self._has_begun = True
        if trainer.is_main and trainer.work_dir and (trainer.work_dir / "safetensors").is_dir():
            files = by_step(trainer.work_dir / "safetensors", self.prefix, ".safetensors")
            for path in (it for step, it in files.items() if step > trainer.step):
                path.rename(place_aside(trainer.work_dir, path.name, trainer.resume_step))

    def on_interval(self, trainer: BaseTrainer) -> None:
        if trainer.work_dir is None or trainer.rollback_before is not None:
            return
        trainer.metrics.read()  # raises if the run has diverged
        # The loss of the step that spoils the weights is still finite.
        if self.keep is not None and (spoilt := _nonfinite(trainer) - self._masks):
            raise NonFiniteError(
                f"The weights ({abridge(spoilt)}) are not finite at step {trainer.step}, so "
                f"{self.name} has not put them in the place of good ones.",
                trainer.step,
            )
        folder = trainer.work_dir / "safetensors"
        average = _ema_hook(trainer) if self.ema else None
        path = folder / f"{self.prefix}-{trainer.step}.safetensors"
        export(trainer, path, average.weights() if average else None)
        self._written_step = trainer.step
        if trainer.is_main and self.keep is not None:
            files = by_step(folder, self.prefix, ".safetensors")
            for old in sorted(step for step in files if step <= trainer.step)[: -self.keep]:
                files[old].unlink()

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and not trainer.is_paused and self._written_step != trainer.step:
            self.on_interval(trainer)


def _nonfinite(trainer: BaseTrainer) -> set[str]:
    import numpy as np

    return {name for name, it in trainer.get_weights().items() if not np.isfinite(it).all()}


def _ema_hook(trainer: BaseTrainer) -> ModelEmaHook | None:
    """Of several, the one whose average is evaluated."""
    hooks = [it for it in trainer.hooks if isinstance(it, ModelEmaHook)]
    return next(iter([it for it in hooks if it.evaluate][-1:] or hooks), None)
