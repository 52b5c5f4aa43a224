"""cpu's stock hooks, to be used as they are or subclassed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hookcore import ConfigError, Hook, hooks
from hookcore.checks import whole_number
from hookcore.compat._adapter import first_of
from hookcore.compat._schedulers import is_plateau
from hookcore.compat.cpu._hook import HookBase


class _Periodic(HookBase):
    """Acts at each period and at the end: in epochs if the run has `max_epochs`."""

    _period: int

    def _act(self) -> None:
        raise NotImplementedError

    def after_epoch(self) -> None:
        if self.every_n_epochs(self._period) or self.is_last_epoch():
            self._act()

    def after_iter(self) -> None:
        by_iters = not self.trainer.train_by_epoch
        if by_iters and (self.every_n_iters(self._period) or self.is_last_iter()):
            self._act()

    def _index(self) -> tuple[str, int]:
        trainer = self.trainer
        return ("epoch", trainer.epoch) if trainer.train_by_epoch else ("iter", trainer.iter)


class EvalHook(_Periodic):
    """Logs the dict of numbers that `eval_func()` returns."""

    priority = 1

    def __init__(self, period: int, eval_func: Callable[[], Any]) -> None:
        self._period, self._eval_func = period, eval_func

    def _act(self) -> None:
        self._do_eval()

    def _do_eval(self) -> None:
        with self.trainer.evaluating():
            results = self._eval_func()
        if results and not isinstance(results, Mapping):
            raise ConfigError(f"eval_func must return a dict of numbers, not {results!r:.100}.")
        self.log(self._index()[1], smooth=False, **(results or {}))


class CheckpointHook(_Periodic):
    """Writes `checkpoints/epoch_N.pth` or `iter_N.pth`, and keeps the newest `max_to_keep`."""

    def __init__(self, period: int, max_to_keep: int | None = None) -> None:
        self._period = period
        self._max_to_keep = max_to_keep and whole_number("max_to_keep", max_to_keep)
        self._recent_checkpoints: list[str] = []

    def _act(self) -> None:
        recent = self._recent_checkpoints
        recent.append("{}_{}.pth".format(*self._index()))
        self.trainer.save_checkpoint(recent[-1])
        while self._max_to_keep and len(recent) > self._max_to_keep:
            Path(self.trainer.ckpt_dir, recent.pop(0)).unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        return {"_recent_checkpoints": list(self._recent_checkpoints)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._recent_checkpoints = list(state_dict["_recent_checkpoints"])


class LoggerHook(HookBase):
    """Reports through `LogHook` and `TensorboardLogHook`. `kwargs` only tune cpu's own writer."""

    priority = 10

    def __init__(self, period: int = 50, tb_log_dir: str = "log_dir", **kwargs: Any) -> None:
        self._period, self._tb_log_dir = period, tb_log_dir

    def __hookcore_natives__(self, earlier: Sequence[Hook]) -> list[Hook]:
        self._console = first_of(hooks.LogHook, earlier) or hooks.LogHook(None)
        self._board = hooks.TensorboardLogHook(None, log_dir=self._tb_log_dir)
        return [self._console, self._board]

    def after_iter(self) -> None:
        is_due = self.every_n_inner_iters if self.trainer.train_by_epoch else self.every_n_iters
        if is_due(self._period):
            self._write_console()
            self._write_tensorboard()

    def after_epoch(self) -> None:
        self._write_tensorboard()

    def _write_console(self) -> None:
        self._console.on_interval(self.trainer.native)

    def _write_tensorboard(self) -> None:
        self._board.on_interval(self.trainer.native)


class LRUpdateHook(HookBase):
    """Steps the scheduler of `LrHook(by="manual")`; a plateau scheduler with "Eval Metric"."""

    priority = 2

    def after_iter(self) -> None:
        self.trainer.lr_scheduler.iter_update()

    def after_epoch(self) -> None:
        scheduler = self.trainer.lr_scheduler
        needs_metric = is_plateau(scheduler.torch_scheduler)
        scheduler.epoch_update(self.metric_storage["Eval Metric"].latest if needs_metric else None)


class DistributedHook(HookBase):
    """Gives the epoch to the training data's samplers, as `DistSamplerHook` does."""

    def before_epoch(self) -> None:
        hooks.DistSamplerHook().before_train_epoch(self.trainer.native)
