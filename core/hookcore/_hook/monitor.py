"""Following one metric to see whether it improves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hookcore._contracts.errors import ConfigError, real_number, suggest, warn
from hookcore._hook.base import Hook
from hookcore._hook.priority import Priority

if TYPE_CHECKING:
    from hookcore._hook.base import BaseTrainer


class MonitorHook(Hook):
    """The base class for hooks that monitor a metric, as early stopping does. `on_value` gets each
    new value once, the same on all ranks.

    It checks the metric after each evaluation and each epoch; a training metric counts as its mean
    over the epoch. Every value that a host, such as Lightning, logs by itself counts. A subclass
    that overrides a stage or the state methods must call `super()`.

    Args:
        monitor: The metric's full name, such as "val/loss". With None it does nothing.
        mode: "min" or "max". It is never guessed from the name.
        min_delta: By how much a value must beat the best to count as an improvement.
        strict: Raise an error as soon as the metric is missing when it is expected. Turn it off for
            a metric that is logged only now and then; it must still appear before the end.
    """

    priority = Priority.LOW  # after the hooks that log what it follows

    def __init__(
        self,
        monitor: str | None,
        mode: str | None,
        min_delta: float = 0.0,
        *,
        strict: bool = True,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        Hook.__init__(self, priority=priority, name=name)
        if (monitor, mode) != (None, None) and not (isinstance(monitor, str) and monitor):
            raise ConfigError(f'{self.name} needs a monitor like "val/loss", not {monitor!r}.')
        if monitor is not None and mode not in ("min", "max"):
            raise ConfigError(
                f'{self.name} needs mode="min" or mode="max" to say whether a lower or a higher '
                f"{monitor!r} is better; it got {mode!r}."
            )
        self.monitor, self.mode, self.strict = monitor, mode, strict
        self.min_delta = real_number(f"{self.name}'s min_delta", min_delta, minimum=0)
        self.best: float | None = None
        self.wait = 0
        """How many values in a row have not improved on `best`."""
        self._data_version = 0

    def on_value(self, trainer: BaseTrainer, value: float, improved: bool) -> None:
        """Called with each new value. `best` and `wait` have already been updated for it."""
        raise NotImplementedError(f"{self.name} must define on_value.")

    def is_better(self, value: float, than: float | None) -> bool:
        """Whether `value` beats `than` by more than `min_delta`. NaN and infinity never do."""
        if not math.isfinite(value) or than is None:
            return math.isfinite(value)
        return (than - value if self.mode == "min" else value - than) > self.min_delta

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and self.monitor is not None:
            self.best, self.wait = None, 0
            self._data_version = trainer.data_version(self.monitor)
            trainer.metrics.watch(self.name)

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        self._look(trainer, None)

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        self._look(trainer, "val")

    def after_host_log(self, trainer: BaseTrainer) -> None:
        self._look(trainer, "host")

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit" and trainer.step and trainer.stop_reason is None:
            self._require_metric(trainer)

    def _look(self, trainer: BaseTrainer, mode: str | None) -> None:
        if trainer.task != "fit" or self.monitor is None:
            return
        value = trainer.broadcast(trainer.metrics.take(self.name, mode=mode).get(self.monitor))
        if value is not None:
            improved = self.is_better(value, self.best)
            self.best, self.wait = (value, 0) if improved else (self.best, self.wait + 1)
            self.on_value(trainer, value, improved)
        elif self.strict and _is_overdue(trainer, self.monitor, mode):
            self._require_metric(trainer)

    def _require_metric(self, trainer: BaseTrainer) -> None:
        if self.monitor is None:
            return
        names = trainer.broadcast(trainer.metrics.names())
        if self.monitor not in names:
            no_data = self.monitor.startswith("val/") and trainer.val_data is None
            hint = " fit was given no val_data." if no_data else suggest(self.monitor, names)
            raise ConfigError(
                f"{self.name} monitors {self.monitor!r}, which has not appeared by step "
                f"{trainer.step}. The metrics are: {', '.join(names) or 'none'}.{hint}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "wait": self.wait,
            "follows": [self.monitor, self.mode],
            "data version": self._data_version,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.wait = state["best"], state["wait"]
        if not self.follows_the_same(state):
            is_edited = state.get("follows") not in (None, [self.monitor, self.mode])
            if is_edited and self.best is not None and self.monitor is not None:
                monitor, mode = state["follows"]
                warn(
                    f"{self.name} had the monitor {monitor!r} and the mode {mode!r} in the saved "
                    f"run, and now has {self.monitor!r} and {self.mode!r}, so it starts afresh."
                )
            self.best, self.wait = None, 0

    def follows_the_same(self, state: dict[str, Any]) -> bool:
        """Whether `state` was saved with this monitor, mode and data, so that its scores count."""
        is_same_data = state.get("data version", 0) == self._data_version
        return bool(is_same_data) and state.get("follows") in (None, [self.monitor, self.mode])


def _is_overdue(trainer: BaseTrainer, metric: str, mode: str | None) -> bool:
    if trainer.mode == "train" and trainer.host_owns("logs"):  # it logs when it likes
        return mode == "host" and trainer.finished_epochs > 0 and metric.startswith("train/")
    if trainer.mode == "train":
        # A loop that the user keeps may evaluate by itself, after the epoch's end.
        has_to_wait = trainer.val_data is not None or trainer.train_data is None
        return not has_to_wait or metric.startswith("train/")
    # A hook may log the metric at an epoch's end, so other names get one epoch.
    sets = list(trainer.val_data) if isinstance(trainer.val_data, Mapping) else ["val"]
    if trainer.eval_name in sets and metric.startswith(f"{trainer.eval_name}/"):
        return True
    if metric.startswith("train/") and trainer.host_owns("logs"):
        return False
    return trainer.eval_name == sets[-1] and trainer.finished_epochs > 0
