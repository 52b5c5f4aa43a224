"""cpu's base class, and the trainer as its hooks see it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hookcore import BaseTrainer, ConfigError, Hook
from hookcore._contracts.errors import nowhere_to_write, suggest
from hookcore._run.run import run_of
from hookcore.compat._adapter import Adapter, Routes, hooks_as_given
from hookcore.compat._named_files import link, save_named, states_of
from hookcore.compat._view import View, alias, not_provided
from hookcore.compat.cpu._scheduler import LRWarmupScheduler

_WINDOW = 20


class HookBase:
    """A hook whose stages take no argument and reach the run through `self.trainer`."""

    trainer: Any = None
    priority: int = 5
    """From 1, which runs first, to 10. Ten times this is the priority among native hooks."""

    def before_train(self) -> None:
        """`fit` starts."""

    def after_train(self) -> None:
        """`fit` has ended normally."""

    def before_epoch(self) -> None:
        """A training epoch starts, in a run that has `max_epochs`."""

    def after_epoch(self) -> None:
        """A training epoch is complete, in a run that has `max_epochs`."""

    def before_iter(self) -> None:
        """An update is about to be made."""

    def after_iter(self) -> None:
        """An update has been made."""

    @property
    def checkpointable(self) -> bool:
        return callable(getattr(self, "state_dict", None))

    @property
    def class_name(self) -> str:
        return type(self).__name__

    @property
    def metric_storage(self) -> Any:
        return self.trainer.metric_storage

    def log(self, *args: Any, **values: Any) -> None:
        """`log(iter=None, smooth=True, **values)` records metrics for all loggers."""
        self.trainer.log(*args, **values)

    def every_n_epochs(self, n: int) -> bool:
        return Hook().every_n_epochs(self.trainer.native, n)

    def every_n_iters(self, n: int) -> bool:
        return Hook().every_n_iters(self.trainer.native, n)

    def every_n_inner_iters(self, n: int) -> bool:
        return Hook().every_n_inner_iters(self.trainer.native, n)

    def is_last_epoch(self) -> bool:
        return Hook().is_last_epoch(self.trainer.native)

    def is_last_iter(self) -> bool:
        return Hook().is_last_iter(self.trainer.native)

    def is_last_inner_iter(self) -> bool:
        return Hook().is_last_inner_iter(self.trainer.native)

    def __hookcore_hook__(self, earlier: Sequence[Hook]) -> Hook | list[Hook]:
        if isinstance(self.priority, bool) or self.priority not in range(1, 11):
            raise ConfigError(
                f"{self.class_name} has priority {self.priority!r}. In the cpu dialect, give a "
                "whole number from 1 to 10."
            )
        return _CpuAdapter(self, 10 * self.priority, earlier).with_natives(earlier)


class _Buffer(NamedTuple):
    latest: float
    avg: float
    global_avg: float
    global_sum: float

    def __getattr__(self, name: str) -> Any:
        raise not_provided("metric_storage[...]", name, self)


class _MetricStorage(Mapping[str, _Buffer]):
    """The trainer's own metrics under cpu's names, so it is saved with them and costs nothing
    until it is read."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self._trainer = trainer
        self._logged: dict[str, tuple[int, bool]] = {}

    def update(self, iter: int | None = None, smooth: bool = True, **values: Any) -> None:
        self._trainer.log(values)
        for name in values:
            following = self._logged.get(name, (-1, smooth))[0] + 1
            self._logged[name] = (following if iter is None else iter, smooth)

    @property
    def values_maybe_smooth(self) -> dict[str, tuple[int, float]]:
        found, names = {}, self._names()
        for name, buffer in self.items():
            is_averaged = name.endswith("_time") or names.get(name, "").startswith("train/")
            at, smooth = self._logged.get(name, (self._trainer.iter, is_averaged))
            found[name] = (at, buffer.avg if smooth else buffer.latest)
        return found

    def __getitem__(self, name: str) -> _Buffer:
        metrics, step = run_of(self._trainer).state.metrics, self._trainer.step
        ours = self._names().get("total_loss" if name == "loss" else name)
        ours = name if name in metrics else ours
        if ours is None:
            measured = self._measured()
            if name not in measured:
                raise KeyError(f"There is no metric {name!r} yet.{suggest(name, self)}")
            return measured[name]
        mean, series = metrics.overall_mean(ours), metrics.series(ours)
        total = mean * step if series.averaged else series.total[0]
        return _Buffer(metrics.latest(ours), metrics.window_mean(ours, _WINDOW), mean, total)

    def __iter__(self) -> Iterator[str]:
        return iter({**self._measured(), **self._names()})

    def __len__(self) -> int:
        return len({**self._measured(), **self._names()})

    def __getattr__(self, name: str) -> Any:
        raise not_provided("metric_storage", name, self)

    def _names(self) -> dict[str, str]:
        return {
            "total_loss" if it == "train/loss" else it.removeprefix("train/"): it
            for it in self._trainer.metrics.names()
        }

    def _measured(self) -> dict[str, _Buffer]:
        step, clock, lr = self._trainer.step, self._trainer.clock, self._trainer.lr
        if not step:
            return {}
        each = clock.elapsed / step
        data = clock.data_seconds / max(1, step - (self._trainer.resume_step or 0))
        return {
            **({} if lr is None else {"lr": _Buffer(lr, lr, lr, lr * step)}),
            "data_time": _Buffer(data, data, data, data * step),
            "iter_time": _Buffer(clock.elapsed - clock.elapsed_before, each, each, clock.elapsed),
        }


class _CpuView(View):
    called = "self.trainer"
    without_effect = (
        *("_clip_grad_norm", "_enable_amp", "_grad_scaler", "_data_iter", "train_one_iter"),
        *("train_one_epoch", "unpack_batch_dict"),
    )

    cur_epoch = alias("epoch")
    cur_iter = alias("iter")
    epoch, iter = cur_epoch, cur_iter  # their names in the release on PyPI
    inner_iter = alias("inner_iter")
    epoch_len = alias("iters_per_epoch")
    max_iters = alias("total_iters")
    model_or_module = alias("model")
    data_loader = alias("train_data")
    _hooks = property(hooks_as_given)

    def __init__(self, trainer: BaseTrainer) -> None:
        super().__init__(trainer)
        vars(self)["_storage"] = _MetricStorage(trainer)

    lr = alias("lr")

    @property
    def metric_storage(self) -> _MetricStorage:
        storage: _MetricStorage = self._storage
        return storage

    def log(self, *args: Any, **values: Any) -> None:
        self.metric_storage.update(*args, **values)

    @property
    def lr_scheduler(self) -> Any:
        """One that is left to the hooks gets cpu's `iter_update` and `epoch_update`."""
        scheduler = super().lr_scheduler
        if self.steps_scheduler and scheduler is not None and not hasattr(scheduler, "iter_update"):
            return LRWarmupScheduler(scheduler, by_epoch=self.train_by_epoch)
        return scheduler

    @property
    def start_epoch(self) -> int:
        return self.start_iter // (self.native.iters_per_epoch or self.start_iter + 1)

    @property
    def tb_log_dir(self) -> str:
        return f"{self.work_dir}/tb_logs"

    @property
    def start_iter(self) -> int:
        return self.native.resume_step or 0

    @property
    def max_epochs(self) -> int:
        return self.native.max_epochs or 0

    @property
    def train_by_epoch(self) -> bool:
        return self.native.max_epochs is not None

    @property
    def ckpt_dir(self) -> str:
        return f"{self.work_dir}/checkpoints"

    def save_checkpoint(self, file_name: str | None = None) -> None:
        """Write `ckpt_dir/file_name` now, and ask for a checkpoint to resume from."""
        native = self.native
        native.request_checkpoint()
        if file_name is None:
            return
        if native.work_dir is None:
            raise nowhere_to_write(f"The hook that saves {file_name}")
        path = Path(self.ckpt_dir, file_name)
        save_named(native, path, self._checkpoint)
        if native.is_main and path.name != "latest.pth":
            link(Path(self.ckpt_dir, "latest.pth"), path)

    def _checkpoint(self, weights: dict[str, Any]) -> dict[str, Any]:
        states = states_of(optimizer=self.optimizer, lr_scheduler=super().lr_scheduler)
        return {"epoch": self.epoch, "iter": self.iter, "model": weights, **states}


class _CpuAdapter(Adapter):
    base = HookBase
    view_class = _CpuView

    def after_init(self, trainer: BaseTrainer) -> None:
        super().after_init(trainer)
        self.hook.trainer = self.view

    def routes(self, trainer: BaseTrainer) -> Routes:
        if trainer.task not in (None, "fit"):
            return {}
        routes = {"before_run": ("before_train",), "after_run": ("after_train",)}
        by_epoch = trainer.task is None or trainer.max_epochs is not None
        for unit in ("iter", "epoch") if by_epoch else ("iter",):
            routes |= {f"{when}_train_{unit}": (f"{when}_{unit}",) for when in ("before", "after")}
        return routes

    def call(self, name: str) -> None:
        self.hook.trainer = self.view  # it may have served another trainer meanwhile
        getattr(self.hook, name)()
