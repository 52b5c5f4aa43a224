from __future__ import annotations

import logging
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from hookcore import BaseTrainer, NonFiniteError
from hookcore.hooks._logging import jsonl as _jsonl
from hookcore.hooks._logging.logger import NOT_SHOWN, LoggerHook, Row

_log = logging.getLogger("hookcore")


class LogHook(LoggerHook):
    """Prints metrics to the console, and writes them to `metrics.jsonl`. That file and
    `events.jsonl` are in the `work_dir`.

    Lines go through the logger "hookcore", or to stderr if logging is not configured. Each training
    metric shows its mean since the previous line, and then its mean over the run.

    Args:
        every: How often to report training metrics. Evaluations are always reported.

    Example:
        ```python
        hook = LogHook(every=10)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    _file: BinaryIO | None = None
    _last: tuple[int, Row] | None = None
    """The steps before an error. They are not in the state: a resume reports them as usual."""

    def after_init(self, trainer: BaseTrainer) -> None:
        super().after_init(trainer)
        if _log.level == logging.NOTSET:
            _log.setLevel(logging.INFO)

    def open(self, trainer: BaseTrainer, last_step: int | None) -> None:
        if trainer.work_dir is not None:
            path = trainer.work_dir / "metrics.jsonl"
            self._file = _jsonl.open_after(path, last_step, trainer.resume_step)
            if trainer.resume_step is None:
                _forget_earlier_run(trainer.work_dir / "events.jsonl")

    def write(self, trainer: BaseTrainer, step: int, row: Row) -> None:
        if self._last is not None and self._last[0] == step:
            row, self._last = {**self._last[1], **row}, None
        if self._file is not None:
            _jsonl.append(self._file, {"step": step, **row})

    def on_error(self, trainer: BaseTrainer, error: BaseException) -> None:
        # On several ranks a read might wait for one that is gone, unless it has been made.
        can_read = trainer.world_size == 1 or isinstance(error, NonFiniteError)
        if self._file is None or not (can_read and isinstance(error, Exception)):
            return
        with suppress(Exception):  # the device may be what has failed
            with suppress(NonFiniteError):
                trainer.metrics.read()
            step = trainer.metrics.last_finite_step()
            values = trainer.metrics.take(self.name, mode="train", clear=False)
            means = {name: it for name, it in values.items() if name.startswith("train/")}
            if means and step > max(self._reported_step, self._written_step or 0):
                self._last = step, {"epoch": trainer.epoch, **means}

    def close(self, trainer: BaseTrainer) -> None:
        if self._file is not None:
            with self._file:
                try:
                    if self._last is not None:
                        self.write(trainer, *self._last)
                finally:
                    self._file = self._last = None

    def show(self, trainer: BaseTrainer, values: Row) -> None:
        if not _log.isEnabledFor(logging.INFO):
            return
        parts = [
            _describe(trainer, *it) for it in values.items() if not it[0].startswith(NOT_SHOWN)
        ]
        if parts:
            # As `_log.info` would, without its costly search of the stack for this very line.
            line = "  ".join([_position(trainer), *parts] if trainer.task == "fit" else parts)
            _log.handle(_log.makeRecord(_log.name, logging.INFO, __file__, _LINE, line, (), None))

    def after_resume(self, trainer: BaseTrainer) -> None:
        super().after_resume(trainer)
        if trainer.rolled_back_from is None:
            _record(trainer, "resume", trainer.step)
        else:
            _record(trainer, "rollback", trainer.step, from_step=trainer.rolled_back_from)

    def after_checkpoint(self, trainer: BaseTrainer, path: Path) -> None:
        # Ours may be committed some steps later. A host's is not, and has a name of the host's.
        step = os.path.basename(path).removeprefix("step-")
        _record(trainer, "checkpoint", int(step) if step.isdecimal() else trainer.step)

    def after_run(self, trainer: BaseTrainer) -> None:
        super().after_run(trainer)
        if trainer.task != "fit" or not trainer.is_main:
            return
        if trainer.stop_reason is not None and trainer.step != trainer.resume_step:
            _log.info("Stopped at step %d. %s", trainer.step, trainer.stop_reason)


_LINE = LogHook.show.__code__.co_firstlineno


def _forget_earlier_run(events: Path) -> None:
    if events.exists():
        _jsonl.open_after(events, 0).close()  # this run may already have saved at step 0


def _record(trainer: BaseTrainer, event: str, step: int, **details: Any) -> None:
    if trainer.is_main and trainer.work_dir is not None:
        with _jsonl.open_after(trainer.work_dir / "events.jsonl", math.inf) as file:
            _jsonl.append(file, {"step": step, "event": event, "time": time.time(), **details})


def _position(trainer: BaseTrainer) -> str:
    epochs, steps = (f"/{it}" if it else "" for it in (trainer.max_epochs, trainer.total_iters))
    return f"epoch {trainer.epoch + 1}{epochs}  step {trainer.step}{steps}"


def _describe(trainer: BaseTrainer, name: str, value: float) -> str:
    match name:
        case "time/data" | "time/step":
            return f"{name.removeprefix('time/')} time {value * 1000:.3g} ms"
        case "time/samples_per_second" | "time/tokens_per_second":
            unit = name.removeprefix("time/").removesuffix("_per_second")
            return f"{value:.{0 if value > 100 else 2}f} {unit}/s"
        case "time/left":
            minutes, seconds = divmod(round(value), 60)
            return f"left {minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
        case "memory/peak_bytes":
            return f"memory {value / 2**20:.0f} MiB"
    if name.startswith("train/"):
        return f"{name} {value:.4g} ({trainer.metrics.overall_mean(name):.4g})"
    return f"{name} {value:.4g}"
