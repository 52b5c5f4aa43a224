"""modelscope's stock hooks for logging, to be used as they are or subclassed."""

from __future__ import annotations

import json
import numbers
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hookcore
from hookcore import Priority, ProbeData, hooks
from hookcore.compat._adapter import first_of
from hookcore.compat.modelscope._hook import Hook
from hookcore.compat.modelscope._loading import Loading, every
from hookcore.compat.modelscope._names import EnhancedEncoder, LogKeys, is_master

_TIMERS = (LogKeys.ITER_TIME, LogKeys.DATA_LOAD_TIME)


class IterTimerHook(Hook):
    """Puts `data_load_time` and `iter_time` into the log buffer."""

    PRIORITY = Priority.LOW

    def before_epoch(self, trainer: Any) -> None:
        self.start_time = time.time()

    def before_iter(self, trainer: Any) -> None:
        trainer.log_buffer.update({LogKeys.DATA_LOAD_TIME: time.time() - self.start_time})

    def after_iter(self, trainer: Any) -> None:
        started, self.start_time = self.start_time, time.time()
        trainer.log_buffer.update({LogKeys.ITER_TIME: self.start_time - started})

    def as_configured(self, loading: Loading) -> list[Any]:
        return []  # each of our loggers reports times


class LoggerHook(Hook):
    """The base of loggers: `log(trainer)` is called when `trainer.log_buffer.output` is ready."""

    PRIORITY = Priority.VERY_LOW

    def __init__(
        self,
        interval: int = 10,
        ignore_last: bool = True,
        reset_flag: bool = False,
        by_epoch: bool = True,
    ) -> None:
        self.interval, self.ignore_last = interval, ignore_last
        self.reset_flag, self.by_epoch = reset_flag, by_epoch

    def log(self, trainer: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define log(self, trainer).")

    @staticmethod
    def is_scalar(val: Any, include_np: bool = True, include_torch: bool = True) -> bool:
        is_included = include_np if type(val).__module__ == "numpy" else include_torch
        is_one = getattr(val, "shape", None) in ((), (1,))
        return isinstance(val, numbers.Number) or (is_included and is_one)

    def fetch_tensor(self, trainer: Any, n: int = 0) -> None:
        for values in trainer.log_buffer.val_history.values():
            values[-n:] = trainer.native.to_numpy(values[-n:])

    def get_epoch(self, trainer: Any) -> int:
        return int(trainer.epoch + 1)

    def get_iter(self, trainer: Any, inner_iter: bool = False) -> int:
        return int(1 + (trainer.inner_iter if self.by_epoch and inner_iter else trainer.iter))

    def before_run(self, trainer: Any) -> None:
        trainer.get_hook(LoggerHook)[-1].reset_flag = True  # the last one clears the output

    def before_epoch(self, trainer: Any) -> None:
        trainer.log_buffer.clear()

    def after_train_iter(self, trainer: Any) -> None:
        is_due = self.every_n_inner_iters if self.by_epoch else self.every_n_iters
        if is_due(trainer, self.interval) or (not self.ignore_last and self.end_of_epoch(trainer)):
            trainer.log_buffer.average(self.interval)
        self._log_if_ready(trainer)

    def after_train_epoch(self, trainer: Any) -> None:
        self._log_if_ready(trainer)

    def _log_if_ready(self, trainer: Any) -> None:
        if trainer.log_buffer_is_ready:
            self.log(trainer)
            if self.reset_flag:
                trainer.log_buffer.clear_output()


class TextLoggerHook(LoggerHook):
    """Prints through `LogHook`, and appends a line to `{timestamp}.log.json`."""

    def __init__(
        self,
        by_epoch: bool = True,
        interval: int = 10,
        ignore_last: bool = True,
        reset_flag: bool = False,
        out_dir: str | None = None,
        ignore_rounding_keys: str | Sequence[str] | None = "lr",
        rounding_digits: int = 5,
    ) -> None:
        super().__init__(interval, ignore_last, reset_flag, by_epoch)
        keys = ignore_rounding_keys or ()
        self.ignore_rounding_keys = [keys] if isinstance(keys, str) else list(keys)
        self.out_dir, self.rounding_digits = out_dir, rounding_digits

    def __hookcore_natives__(self, earlier: Sequence[hookcore.Hook]) -> list[hookcore.Hook]:
        self._console = first_of(hooks.LogHook, earlier) or hooks.LogHook(None)
        return [self._console]

    def before_run(self, trainer: Any) -> None:
        super().before_run(trainer)
        self.out_dir = self.out_dir or trainer.work_dir
        self.json_log_path = str(Path(self.out_dir, f"{trainer.timestamp}.log.json"))
        if trainer.meta is not None:
            self._dump_log(trainer.meta)

    def log(self, trainer: Any) -> dict[str, Any]:
        place = {"epoch": self.get_epoch(trainer), "iter": self.get_iter(trainer, inner_iter=True)}
        log_dict = {"mode": trainer.mode, **place, **trainer.log_buffer.output}
        self._log_info(log_dict, trainer)
        self._dump_log(log_dict)
        return log_dict

    def _log_info(self, log_dict: dict[str, Any], trainer: Any) -> None:
        self._console.on_interval(trainer.native)

    def _dump_log(self, log_dict: dict[str, Any]) -> None:
        if not is_master():
            return
        rounded = {
            name: round(it, self.rounding_digits)
            for name, it in log_dict.items()
            if isinstance(it, float) and name not in self.ignore_rounding_keys
        }
        Path(self.json_log_path).parent.mkdir(parents=True, exist_ok=True)
        with open(self.json_log_path, "a") as file:
            print(json.dumps({**log_dict, **rounded}, cls=EnhancedEncoder), file=file)

    def as_configured(self, loading: Loading) -> list[Any]:
        return [self if self.out_dir else hooks.LogHook(every(self.interval))]


class _Board(hooks.TensorboardLogHook):
    """Writes into modelscope's folder by default, and leaves out `skipped`."""

    skipped: Sequence[str] = ()

    def after_init(self, trainer: hookcore.BaseTrainer) -> None:
        self.log_dir = self.log_dir or (
            trainer.work_dir and trainer.work_dir / "tensorboard_output"
        )
        super().after_init(trainer)

    def write(self, trainer: hookcore.BaseTrainer, step: int, row: dict[str, float]) -> None:
        names = [it for it in row if it.removeprefix("train/") not in self.skipped]
        super().write(trainer, step, {name: row[name] for name in names})


class TensorboardHook(LoggerHook):
    """Reports through `TensorboardLogHook`, with the images in `trainer.visualization_buffer`."""

    def __init__(
        self,
        out_dir: str | None = None,
        interval: int = 10,
        ignore_last: bool = True,
        reset_flag: bool = False,
        by_epoch: bool = True,
        skip_keys: Sequence[str] = _TIMERS,
    ) -> None:
        super().__init__(interval, ignore_last, reset_flag, by_epoch)
        self.out_dir, self.skip_keys = out_dir, skip_keys

    def __hookcore_natives__(self, earlier: Sequence[hookcore.Hook]) -> list[hookcore.Hook]:
        self._board = _Board(None, log_dir=self.out_dir, name="TensorboardLogHook")
        self._board.skipped = self.skip_keys
        return [self._board]

    def log(self, trainer: Any) -> None:
        self.visualization_log(trainer)
        for name, value in trainer.log_buffer.output.items():
            if isinstance(value, str) and name not in self.skip_keys:
                self._board.on_probe(trainer.native, name, value)
        self._board.on_interval(trainer.native)

    def visualization_log(self, trainer: Any) -> None:
        for key, shown in trainer.visualization_buffer.output.items():
            images = shown.get("images", [])
            names = shown.get("filenames") or [f"image_{at}" for at in range(len(images))]
            for name, image in zip(names, images, strict=True):
                self._board.on_probe(trainer.native, f"{key}/{name}", ProbeData(image, True))
        trainer.visualization_buffer.clear_output()

    def as_configured(self, loading: Loading) -> list[Any]:
        if set(self.skip_keys) - set(_TIMERS):
            return [self]
        return [hooks.TensorboardLogHook(every(self.interval), log_dir=self.out_dir)]
