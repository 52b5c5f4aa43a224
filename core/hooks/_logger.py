from __future__ import annotations

from typing import Any

from hookcore import BaseTrainer, Every, PeriodicHook, Priority

Row = dict[str, float]

_MEASURED = ("time/", "memory/")


class LoggerHook(PeriodicHook):
    """The base of hooks that send metrics somewhere. It gives `write` one row for each step.

    A row has the training means since the row before, the latest of what hooks have logged,
    the step's evaluation, `epoch`, `lr`, and `time/...` and `memory/...` figures. It is
    written once its step is over, and only on rank 0. A subclass defines `write`, and `open`
    and `close` if it needs them; one that overrides a stage calls `super()`.

    Args:
        every: How often to report training metrics. Evaluations are always reported.
    """

    priority = Priority.LOWEST

    def __init__(
        self,
        every: int | str | Every | None = 50,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        self._is_open = False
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

    def ensure_open(self, trainer: BaseTrainer) -> None:
        """Call `open` if that has not happened yet; for writing something other than a row."""
        if not self._is_open:
            self.open(trainer, self._written_step)
            self._is_open = True

    def _start_afresh(self) -> None:
        self._row: Row = {}
        self._row_step = self._reported_step = 0
        self._written_step: int | None = None
        self._mark: tuple[int, int, float, float] | None = None

    def before_run(self, trainer: BaseTrainer) -> None:
        trainer.metrics.watch(self.name)
        if trainer.task == "fit":
            self._start_afresh()
            self._mark = _mark(trainer)

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._close(trainer)
        self._mark = _mark(trainer)

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        if self._row and self._row_step != trainer.step:
            self._write_row(trainer)
        if self.every is not None and self.every.due_after_iter(trainer):
            self.on_interval(trainer)

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        super().after_train_epoch(trainer)
        self._add(trainer, trainer.metrics.take(self.name, mode="epoch"))

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        self._add(trainer, trainer.metrics.take(self.name, mode="val"))

    def on_interval(self, trainer: BaseTrainer) -> None:
        values = trainer.metrics.take(self.name)
        if (lr := trainer.lr) is not None:
            values.setdefault("lr", lr)
        self._reported_step = trainer.step
        self._add(trainer, {**values, **self._measurements(trainer)})

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and trainer.step > self._reported_step and self.every is not None:
            self.on_interval(trainer)

    def teardown(self, trainer: BaseTrainer) -> None:
        try:
            if trainer.task == "fit" and self._row:
                # It stays in the state, so that a run that goes on writes it again, complete.
                row, written_step = self._row, self._written_step
                self._write_row(trainer)
                self._row, self._written_step = row, written_step
        finally:
            self._close(trainer)

    def _add(self, trainer: BaseTrainer, values: Row) -> None:
        if not values:
            return
        if trainer.is_main:
            self.show(trainer, values)
        if trainer.task == "fit":
            if self._row and self._row_step != trainer.step:
                self._write_row(trainer)
            # A row's own fields must not be lost to a metric of the same name.
            renamed = {
                f"logged/{it}" if it in ("step", "epoch") else it: values[it] for it in values
            }
            self._row = {"epoch": trainer.epoch, **self._row, **renamed}
            self._row_step = trainer.step

    def _write_row(self, trainer: BaseTrainer) -> None:
        row, self._row = self._row, {}
        if trainer.is_main:
            self.ensure_open(trainer)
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
        steps, samples, seconds, data = (a - b for a, b in zip(self._mark, before, strict=True))
        measured = {
            "time/data": data / steps,
            "time/step": (seconds - data) / steps,
            "time/samples_per_second": samples / seconds,
        }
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


def _mark(trainer: BaseTrainer) -> tuple[int, int, float, float]:
    samples, clock = trainer.metrics.samples(), trainer.clock
    return trainer.step, samples, clock.now() - clock.paused_seconds, clock.data_seconds
