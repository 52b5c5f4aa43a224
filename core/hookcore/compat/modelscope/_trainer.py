"""The trainer as modelscope's hooks see it."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from hookcore import BaseTrainer, ConfigError
from hookcore._run.run import run_of
from hookcore.compat._adapter import hooks_as_given
from hookcore.compat._view import View, alias, not_provided

_MOST_KEPT = 10_000


class _Output(dict[str, Any]):
    """What a hook puts here is meant for the loggers, so its numbers become metrics."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self._trainer = trainer

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        with contextlib.suppress(ConfigError):  # not a number
            self._trainer.log({name: value})

    def update(self, *args: Any, **values: Any) -> None:
        for name, value in dict(*args, **values).items():
            self[name] = value


class _LogBuffer:
    def __init__(self, trainer: BaseTrainer) -> None:
        self._trainer = trainer
        self.val_history: dict[str, list[Any]] = {}
        self.n_history: dict[str, list[float]] = {}
        self.output = _Output(trainer)
        self.ready = False
        self._epoch = self._step = 0

    def update(self, vars: dict[str, Any], count: int = 1) -> None:
        self._trainer.log(vars)
        for name, value in vars.items():
            self._extend(name, [value], count)

    def average(self, n: int = 0) -> None:
        """Put the means of the last `n` values, or of all, into `output`."""
        for name, values in self.val_history.items():
            counts = self.n_history[name][-n:]
            numbers = map(float, self._trainer.to_numpy(values[-n:]))
            total = sum(value * count for value, count in zip(numbers, counts, strict=True))
            dict.__setitem__(self.output, name, total / sum(counts))
        self.ready = True

    def clear(self) -> None:
        self.val_history.clear()
        self.n_history.clear()
        self.clear_output()

    def clear_output(self) -> None:
        self.output.clear()
        self.ready = False

    def keep_to_this_step(self) -> None:
        if self._step != self._trainer.step:
            self.clear()
            self._step = self._trainer.step

    def catch_up(self) -> None:
        """Take in the losses since the last look. Until a hook looks, they stay on the device."""
        trainer = self._trainer
        if trainer.epoch != self._epoch or trainer.step < self._step:
            self.clear()
            self._epoch, self._step = trainer.epoch, trainer.epoch_start_step
        new, self._step = trainer.step - self._step, trainer.step
        for name in trainer.metrics.names() if new else ():
            series = run_of(trainer).state.metrics.series(name)
            if series.averaged and "loss" in name:
                self._extend(name.removeprefix("train/"), list(series.values)[-new:], 1)
        if (lr := trainer.lr) is not None:
            dict.__setitem__(self.output, "lr", lr)

    def _extend(self, name: str, values: list[Any], count: int) -> None:
        for history, more in ((self.val_history, values), (self.n_history, [count] * len(values))):
            kept = history.setdefault(name, [])
            kept.extend(more)
            del kept[:-_MOST_KEPT]

    def __getattr__(self, name: str) -> Any:
        raise not_provided("trainer.log_buffer", name, self)


class TrainerView(View):
    called = "trainer"
    without_effect = ("_epoch", "_iter", "_inner_iter", "_max_epochs", "_mode")

    inner_iter = alias("inner_iter")
    max_epochs = alias("max_epochs")
    max_iters = alias("total_iters")
    iters_per_epoch = alias("iters_per_epoch")
    device = alias("device")
    data_batch = alias("batch")
    train_dataloader = alias("train_data")
    eval_dataloader = alias("val_data")
    train_outputs = alias("outputs")
    hooks = property(hooks_as_given)

    def __init__(self, trainer: BaseTrainer) -> None:
        super().__init__(trainer)
        self._log_buffer, self._eval_buffer = _LogBuffer(trainer), _LogBuffer(trainer)
        self._dist = trainer.world_size > 1
        self.timestamp = time.strftime("%Y%m%d_%H%M%S")
        self.meta: dict[str, Any] | None = None

    @property
    def epoch(self) -> int:
        return self.native.finished_epochs if self._stage == "after_run" else self.native.epoch

    @property
    def iter(self) -> int:
        return self._iters_done()

    @property
    def cumulative_iters(self) -> int:
        """Iterations for each update: always one, whatever is accumulated."""
        return 1

    @property
    def mode(self) -> str:
        return {"train": "train", "val": "eval", "predict": "inference"}[self.native.mode]

    @property
    def log_buffer(self) -> _LogBuffer:
        """An evaluation has its own, so that training losses are not shown as its results."""
        if self.native.mode == "train":
            self._log_buffer.catch_up()
            return self._log_buffer
        self._eval_buffer.keep_to_this_step()
        if self._stage == "after_val_epoch":
            dict.update(self._eval_buffer.output, self.metric_values or {})
        return self._eval_buffer

    @property
    def metric_values(self) -> dict[str, float] | None:
        """The latest evaluation's results, or None before the first."""
        native = self.native
        return self._latest_of(native.eval_name if native.mode == "val" else "val") or None

    @property
    def _stop_training(self) -> bool:
        return self.native.stop_reason is not None

    @_stop_training.setter
    def _stop_training(self, stop: bool) -> None:
        if stop:
            self.native.request_stop(f"{self._caller.name} set _stop_training")

    def get_hook(self, cls: type) -> list[Any]:
        return [hook for hook in self.hooks if isinstance(hook, cls)]

    def unwrap_module(self, model: Any) -> Any:
        while hasattr(model, "module"):
            model = model.module
        return model

    def evaluate(self) -> dict[str, float]:
        """Evaluate `val_data` now. All ranks must call it."""
        if self.native.val_data is None:
            raise ConfigError("A hook calls trainer.evaluate(), but fit was given no val_data.")
        place = self._stage, self._caller
        try:
            results = self.native.evaluate(self.native.val_data)
        finally:
            self.enter(*place)
        return {name.removeprefix("val/"): value for name, value in results.items()}
