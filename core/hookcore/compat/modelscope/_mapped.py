"""Our hooks, bent to the way in which a modelscope configuration counts."""

from __future__ import annotations

import math

from hookcore import BaseTrainer, Every, Hook, MonitorHook, Priority, hooks
from hookcore._contracts.errors import nowhere_to_write
from hookcore.compat._named_files import save_named
from hookcore.compat.modelscope._files import file_names
from hookcore.compat.modelscope._hook import evaluation_is_coming

WARMUPS = ("LinearWarmup", "ConstantWarmup", "ExponentialWarmup")


class EarlyStop(hooks.EarlyStopHook):
    """Counts the latest evaluation once at each of `checks`, however many there have been."""

    priority = Priority.VERY_LOW
    checks, check_finite = Every("1 epoch"), True
    _is_waiting = False

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        if self.checks.due_after_iter(trainer):
            self._check(trainer, "after_train_iter")

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        if self.checks.due_after_epoch(trainer):
            self._check(trainer, "after_train_epoch")

    def _check(self, trainer: BaseTrainer, stage: str) -> None:
        self._is_waiting = evaluation_is_coming(trainer, trainer.hooks, stage)
        if not self._is_waiting:
            super().after_train_epoch(trainer)

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        # A metric that is missing is reported at once.
        is_missing = trainer.broadcast(str(self.monitor) not in trainer.metrics)
        if trainer.eval_name == "val" and (self._is_waiting or is_missing):
            self._is_waiting = False
            super().after_val_epoch(trainer)

    def on_value(self, trainer: BaseTrainer, value: float, improved: bool) -> None:
        super().on_value(trainer, value, improved)
        if self.check_finite and not math.isfinite(value):
            trainer.request_stop(f"{self.name}: {self.monitor} is {value}")


class NamedBest(MonitorHook):
    """Keeps the weights that have scored best in `work_dir`, under `file_name`."""

    def __init__(self, monitor: str, mode: str, file_name: str) -> None:
        super().__init__(monitor, mode, name="BestCkptSaverHook")
        self.file_name = file_names(file_name)[0]

    def after_init(self, trainer: BaseTrainer) -> None:
        if trainer.work_dir is None:
            raise nowhere_to_write(self.name)

    def on_value(self, trainer: BaseTrainer, value: float, improved: bool) -> None:
        if improved and trainer.work_dir is not None:
            save_named(trainer, trainer.work_dir / self.file_name)


class ByBatch(hooks.LrHook):
    """Steps the scheduler `batches` times for each update, as modelscope does by step."""

    batches = 1

    def _step_to(self, t: int) -> None:
        super()._step_to(t * self.batches)


def warmup_factor(kind: str, ratio: float, t: int, length: int) -> float:
    left = max(1 - t / length, 0)
    if kind == "LinearWarmup":
        return 1 - left * (1 - ratio)
    return float(ratio ** (math.ceil(left) if kind == "ConstantWarmup" else left))


class WarmupFactor(Hook):
    """A warm-up as a second factor on the rate. It counts epochs if `batches` is None."""

    priority = Priority.VERY_HIGH

    def __init__(self, kind: str, length: int, ratio: float, batches: int | None) -> None:
        super().__init__(name=kind)
        self._length, self._ratio, self._batches = length, ratio, batches

    def before_train_iter(self, trainer: BaseTrainer) -> None:
        t = trainer.epoch if self._batches is None else trainer.updates * self._batches
        trainer.set_lr_factor(self, warmup_factor(self.name, self._ratio, t, self._length))
