from __future__ import annotations

from collections.abc import Callable
from operator import length_hint
from typing import TYPE_CHECKING, Any

from hookcore import BaseTrainer, ConfigError, Every, PeriodicHook, Priority
from hookcore.checks import warn, whole_number
from hookcore.hooks._files import export
from hookcore.hooks._training.early_stop import EarlyStopHook
from hookcore.hooks._training.point import has_passed, point

if TYPE_CHECKING:
    from hookcore.engine import Average


class SwaHook(PeriodicHook):
    """Stochastic weight averaging (SWA): gives the model an equal-weight average of its parameters
    when training ends.

    Running statistics, such as BatchNorm's, are then recomputed, and the result is written to
    `swa.safetensors` in the `work_dir`. Evaluations during `fit`, and checkpoints, use the weights
    that are being trained and not the average.

    Args:
        start: The first step that may be averaged, or a duration such as "8 epochs".
        every: From then on, how often the weights are added to the average.
        data: The data on which running statistics are recomputed, instead of `train_data`.
        max_batches: Use only this many of its batches on each rank. 0 keeps the statistics from
            training.

    Example:
        ```python
        hook = SwaHook(start="8 epochs", every="1 epoch")
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=10)
        ```
    """

    priority = Priority.LOW  # at the end, after the hooks that write the trained weights
    same_on_all_ranks = True
    needs_weights = True

    def __init__(
        self,
        start: int | str | Every,
        every: int | str | Every = "1 epoch",
        *,
        data: Any = None,
        max_batches: int | None = None,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        if self.every is None or self.every.unit == "second":  # no two runs would be alike
            raise ConfigError(f"{self.name}'s every must be iterations or epochs, not {every!r}.")
        if max_batches is not None:
            whole_number(f"{self.name}'s max_batches", max_batches, minimum=0)
        self.start, self._start = start, point(f"{self.name}'s start", start)
        self.data, self.max_batches = data, max_batches
        self.count = 0
        """How many sets of weights have been averaged."""
        self._average: Average | None = None
        self._new_average: Callable[[], Average]
        self._trained: tuple[int, dict[str, Any]] | None = None

    def after_init(self, trainer: BaseTrainer) -> None:
        if any(isinstance(it, EarlyStopHook) and it.restore_best for it in trainer.hooks):
            raise ConfigError(
                f"{self.name} and EarlyStopHook(restore_best=True) both choose the weights that "
                "the run ends with. Keep one of them."
            )
        self._new_average, self._trained = trainer.average_weights, None

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task != "fit":
            return
        self._average, self.count = None, 0
        if self.max_batches != 0:
            trainer.recompute_statistics(self._data(trainer), max_batches=0)  # raises now
        if self._trained is not None and not trainer.is_trial:
            (version, weights), self._trained = self._trained, None
            if trainer.step and version == trainer.weights_version:
                trainer.set_weights(weights)

    def after_resume(self, trainer: BaseTrainer) -> None:
        if not has_passed(self._start, trainer, ends_epoch=True):  # it has been moved since
            self._average, self.count = None, 0

    def on_interval(self, trainer: BaseTrainer) -> None:
        is_by_epoch = self.every is not None and self.every.unit == "epoch"
        if has_passed(self._start, trainer) or (
            has_passed(self._start, trainer, ends_epoch=True)
            and (is_by_epoch or self.end_of_epoch(trainer))
        ):
            self.count += 1
            if self._average is None:
                self._average = self._new_average()
            else:
                self._average.update(1 - 1 / self.count)

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task != "fit" or trainer.is_paused:
            return
        if self._average is None:
            if trainer.is_main and not trainer.is_trial:
                warn(
                    f"{self.name} has averaged nothing by step {trainer.step} (start="
                    f"{self.start!r}, every {self.every}), so the model keeps its last weights."
                )
            return
        # Without a checkpoint, a later call has nothing else to go on from.
        trained = trainer.get_weights() if trainer.work_dir is None else None
        parameters, averages = trainer.parameters(), self._average.own_tensors()
        trainer.set_weights({name: it for name, it in averages.items() if name in parameters})
        if self.max_batches != 0:
            trainer.recompute_statistics(self._data(trainer), max_batches=self._limit(trainer))
        if trainer.work_dir is not None:
            export(trainer, trainer.work_dir / "swa.safetensors")
        elif trained is not None and not trainer.is_trial:
            self._trained = trainer.weights_version, trained

    def _data(self, trainer: BaseTrainer) -> Any:
        return trainer.train_data if self.data is None else self.data

    def _limit(self, trainer: BaseTrainer) -> int | None:
        """A stream that has not been seen to end may have no end."""
        is_finite = length_hint(self._data(trainer)) or (
            self.data is None and trainer.finished_epochs
        )
        may_not_end = trainer.is_trial or not is_finite
        return self.max_batches or (trainer.step if may_not_end else None)

    def state_dict(self) -> dict[str, Any]:
        # Not as "averaged weights", which `export --ema` would take without their statistics.
        mean = None if self._average is None else self._average.own_tensors()
        return {"count": self.count, "mean": mean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average, self.count = None, state["count"]
        if state["mean"] is not None:
            self._average = self._new_average()
            self._average.load(state["mean"])
