from __future__ import annotations

import os
from operator import sub
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every, PeriodicHook, Priority
from hookcore.checks import nowhere_to_write
from hookcore.hooks._logging.claim import Claim

Row = dict[str, float]

_MEASURED = ("time/", "memory/")
NOT_SHOWN = ("weight_norm/", "grad_norm/", "update_ratio/", "system/")
"""Too many for a line of text. They are in the rows."""


class LoggerHook(PeriodicHook):
    """The base class for loggers and experiment trackers. It calls `write` with one row of metrics
    for each logged step.

    A row has the means of the training metrics since the previous row, the latest values that hooks
    have logged, the step's validation metrics, `epoch`, `lr`, `values`, and the `time/...` and
    `memory/...` figures. It is written once its step is over, and only on rank 0. A subclass
    defines `write`, and `open` and `close` if it needs them. If it overrides a stage, it must call
    `super()`.

    Args:
        every: How often to report training metrics. Evaluations are always reported.

    Example:
        ```python
        class PrintRows(LoggerHook):
            def write(self, trainer, step, row):
                print(step, row)

        hook = PrintRows(every=10)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.LOWEST
    skips_trials = True
    _lacks: str | None = None
    """The option that would give it a place to write, if it has none."""

    def __init__(
        self,
        every: int | str | Every | None = 50,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        self._is_open = self._is_fitting = False
        self._claim = Claim()
        self._start_afresh()

    def open(self, trainer: BaseTrainer, last_step: int | None) -> None:
        """Prepare to write. Rows after `last_step` (all, if None) are no longer part of the run."""

    def write(self, trainer: BaseTrainer, step: int, row: Row) -> None:
        """Send one step's row."""
        raise NotImplementedError(f"{self.name} must define write(self, trainer, step, row).")

    def close(self, trainer: BaseTrainer) -> None:
        """Finish writing. After a rollback, `open` is called again."""

    def show(self, trainer: BaseTrainer, values: Row) -> None:
        """See new values at once, before their row is complete; also outside `fit`."""

    def _destination(self, trainer: BaseTrainer, option: str, default: str) -> Path | None:
        """The path in that option, or else `default` in `work_dir`. With neither, `fit` raises."""
        path: Path | None = getattr(self, option) or (
            trainer.work_dir and trainer.work_dir / default
        )
        self._lacks = None if path else option
        return path

    def _open(self, trainer: BaseTrainer) -> None:
        if trainer.is_main and not self._is_open:
            self.open(trainer, self._written_step)
            self._is_open = True

    def _start_afresh(self) -> None:
        self._row: Row = {}
        self._row_step = self._reported_step = 0
        self._written_step: int | None = None
        self._mark: tuple[float, ...] | None = None
        self._is_restored = False
        # Until then `fit` may still restore an earlier run, whose rows must not be erased.
        self._has_begun = False

    def after_init(self, trainer: BaseTrainer) -> None:
        trainer.metrics.watch(self.name)

    def before_run(self, trainer: BaseTrainer) -> None:
        trainer.metrics.watch(self.name)
        if trainer.task == "fit":
            if self._lacks is not None:
                raise nowhere_to_write(self.name, self._lacks)
            self._start_afresh()
            self._is_fitting, self._mark = True, _mark(trainer)
            # An earlier hook may have evaluated in its own before_run.
            self._add(trainer, trainer.metrics.take(self.name, mode="val"))

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._close(trainer)
        if not self._is_restored:  # new to this run: what is already written must stay
            self._row, self._written_step, self._reported_step = {}, trainer.step, trainer.step
        self._is_restored, self._has_begun, self._mark = False, True, _mark(trainer)
        self._open(trainer)

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        self._has_begun = True
        self._open(trainer)  # now, so that a wrong place is found before any training
        super().before_train_epoch(trainer)

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        if self._row and self._row_step != trainer.step:
            self._write_row(trainer)
        every = self.every
        if every is None or (every.unit == "iter" and trainer.step % every.n):
            return  # the usual way out, without a further call
        if every.due_after_iter(trainer):
            self.on_interval(trainer)

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        super().after_train_epoch(trainer)
        self._add(trainer, trainer.metrics.take(self.name, mode="epoch"))

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        if self._is_fitting or trainer.task != "fit":
            self._add(trainer, trainer.metrics.take(self.name, mode="val"))

    def after_host_log(self, trainer: BaseTrainer) -> None:
        if self.every is not None and (values := trainer.metrics.take(self.name, mode="host")):
            if trainer.step > self._reported_step:
                self.on_interval(trainer)
            self._add(trainer, values)

    def on_interval(self, trainer: BaseTrainer) -> None:
        values = trainer.metrics.take(self.name)
        if (lr := trainer.lr) is not None:
            values.setdefault("lr", lr)
        self._reported_step = trainer.step
        self._add(trainer, {**trainer.values, **values, **self._measurements(trainer)})

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task != "fit" or self.every is None:
            return
        if trainer.step > self._reported_step:
            self.on_interval(trainer)
        else:  # what other hooks have logged since the last report
            self._add(trainer, trainer.metrics.take(self.name))

    def teardown(self, trainer: BaseTrainer) -> None:
        try:
            if self._row and self._has_begun:
                # It stays in the state, so that a run that goes on writes it again, complete.
                row, written_step = self._row, self._written_step
                self._write_row(trainer)
                self._row, self._written_step = row, written_step
        finally:
            self._is_fitting = self._has_begun = False
            self._claim.release()
            self._close(trainer)

    def _add(self, trainer: BaseTrainer, values: Row) -> None:
        if not values:
            return
        if trainer.is_main:
            self.show(trainer, values)
        is_new = self._written_step is None or trainer.step > self._written_step
        if trainer.task == "fit" and is_new:
            if self._row and self._row_step != trainer.step:
                self._write_row(trainer)
            # A row's own fields must not be lost to a metric of the same name.
            if "step" in values or "epoch" in values:
                values = {f"logged/{k}" if k in ("step", "epoch") else k: values[k] for k in values}
            self._row = {"epoch": trainer.epoch, **self._row, **values}
            self._row_step = trainer.step

    def _write_row(self, trainer: BaseTrainer) -> None:
        row, self._row = self._row, {}
        if trainer.is_main:
            self._open(trainer)
            self.write(trainer, self._row_step, row)
        self._written_step = self._row_step

    def _close(self, trainer: BaseTrainer) -> None:
        if self._is_open:
            self._is_open = False
            self.close(trainer)

    def _measurements(self, trainer: BaseTrainer) -> Row:
        """Timed between two reads of the metrics, so that work queued on the device counts."""
        before, self._mark = self._mark, _mark(trainer)
        if before is None or before[0] == trainer.step:
            return {}
        steps, samples, tokens, seconds, data = map(sub, self._mark, before)
        measured = {
            "time/data": data / steps,
            "time/step": (seconds - data) / steps,
            "time/samples_per_second": samples / seconds,
        }
        if trainer.metrics.tokens():
            measured["time/tokens_per_second"] = tokens / seconds
        if (total := trainer.total_iters) is not None:
            measured["time/left"] = max(0, total - trainer.step) * seconds / steps
        if (peak := trainer.peak_memory()) is not None:
            measured["memory/peak_bytes"] = peak
        return measured

    def state_dict(self) -> dict[str, Any]:
        return {
            "row": {name: it for name, it in self._row.items() if not name.startswith(_MEASURED)},
            "row step": self._row_step,
            "reported step": self._reported_step,
            "written step": self._written_step,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._row, self._row_step = dict(state["row"]), state["row step"]
        self._reported_step, self._written_step = state["reported step"], state["written step"]
        self._is_restored = True


def place(what: str, path: str | os.PathLike[str] | None) -> Path | None:
    """An option that names a file or a folder, fixed against later changes of directory."""
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "://" in os.fspath(path):
        raise ConfigError(f"{what} must be a local path, not {path!r}.")
    return Path(path).expanduser().absolute()


def _mark(trainer: BaseTrainer) -> tuple[float, ...]:
    counts, clock = (trainer.metrics.samples(), trainer.metrics.tokens()), trainer.clock
    return trainer.step, *counts, clock.now() - clock.paused_seconds, clock.data_seconds
