"""The trainer as modelscope's hooks see it."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from hookcore import BaseTrainer, ConfigError
from hookcore._run.run import run_of
from hookcore.compat._adapter import hooks_as_given, is_a
from hookcore.compat._handover import FOR_THE_UPDATE, trainer_updates
from hookcore.compat._outputs import Watched
from hookcore.compat._view import NotProvided, View, alias, not_provided
from hookcore.compat.modelscope._config import Config

_MOST_KEPT = 10_000


class _LogBuffer:
    def __init__(self, trainer: BaseTrainer) -> None:
        self._trainer = trainer
        self.val_history: dict[str, list[Any]] = {}
        self.n_history: dict[str, list[float]] = {}
        self.output = Watched({}, self._record)
        self.ready = False
        self._epoch = self._step = 0

    def _record(self, name: str, value: Any) -> None:
        """What a hook puts into `output` is meant for the loggers, so numbers become metrics."""
        with contextlib.suppress(ConfigError):  # not a number
            self._trainer.log({name: value})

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


def _counter(name: str) -> Any:
    """`_epoch`, `_iter` and `_inner_iter`, which a hook that loads a checkpoint sets."""
    return property(lambda view: getattr(view, name), lambda view, it: view.set_counter(name, it))


class TrainerView(View):
    called = "trainer"
    without_effect = (
        *("_max_epochs", "_mode", "_metric_values", "_hooks", "_train_iters_per_epoch"),
        *("_eval_iters_per_epoch", "data_loader", "train_dataset", "eval_dataset", "metrics"),
        *("use_fp16", "evaluate", "train_step", "evaluation_step", "evaluation_loop"),
    )

    _epoch, _iter, _inner_iter = map(_counter, ("epoch", "iter", "inner_iter"))
    max_epochs = alias("max_epochs")
    max_iters = alias("total_iters")
    iters_per_epoch = alias("iters_per_epoch")
    device = alias("device")
    train_dataloader = alias("train_data")
    eval_dataloader = alias("val_data")
    hooks = property(hooks_as_given)

    def __init__(self, trainer: BaseTrainer) -> None:
        super().__init__(trainer)
        self._log_buffer, self._eval_buffer = _LogBuffer(trainer), _LogBuffer(trainer)
        self._dist = trainer.world_size > 1
        self.timestamp = time.strftime("%Y%m%d_%H%M%S")
        self.meta: dict[str, Any] | None = None
        self.visualization_buffer = _LogBuffer(trainer)
        self.visualization_buffer.output = Watched({}, lambda name, value: None)
        self.train_preprocessor = self.eval_preprocessor = None
        self._cfg = Config({"task": "", "train": {}})
        self._assigned: dict[str, int] = {}
        self._cumulative_iters = 1
        for hook in trainer.hooks:  # modelscope's checkpoints hold the state of the other hooks
            if not hasattr(hook, "_should_save") and not hasattr(hook, "hook"):
                vars(hook)["_should_save"] = False

    def start(self) -> None:
        self._assigned.clear()

    def set_counter(self, name: str, value: int) -> None:
        if self._stage not in ("before_run", "after_run"):
            raise NotProvided(f"hookcore lets a hook set trainer._{name} only in before_run.")
        self._assigned[name] = value

    def leave(self) -> None:
        if self._stage != "before_run" or not self._assigned:
            return
        step, epoch, inner = self.iter, self.epoch, self.inner_iter
        self._assigned.clear()
        # A checkpoint of an epoch's end counts one iteration too many, and would repeat that end.
        if inner == self.iters_per_epoch and step == (epoch + 1) * inner + 1:
            step, epoch, inner = step - 1, epoch + 1, 0
        self.go_on_from(step, epoch, inner)

    @property
    def epoch(self) -> int:
        ours = self.native.finished_epochs if self._stage == "after_run" else self.native.epoch
        return self._assigned.get("epoch", ours)

    @property
    def iter(self) -> int:
        return self._assigned.get("iter", self._iters_done())

    @property
    def inner_iter(self) -> int:
        return self._assigned.get("inner_iter", self.native.inner_iter)

    @property
    def cumulative_iters(self) -> int:
        """Iterations for each update: one, whatever the trainer accumulates, unless a hook makes
        the update."""
        return self._cumulative_iters

    @cumulative_iters.setter
    def cumulative_iters(self, count: int) -> None:
        if count != 1 and trainer_updates(self.native):
            raise NotProvided(f"A hook sets trainer.cumulative_iters. {FOR_THE_UPDATE}")
        self._cumulative_iters = count

    @property
    def cfg(self) -> Any:
        return self._cfg

    @cfg.setter
    def cfg(self, config: Any) -> None:
        self._cfg = Config(config) if type(config) is dict else config

    @property
    def data_batch(self) -> Any:
        return self.native.batch

    @property
    def train_outputs(self) -> Any:
        return self._outputs()

    @train_outputs.setter
    def train_outputs(self, given: dict[str, Any]) -> None:
        outputs, given = self._outputs(), dict(given)
        outputs.clear()
        outputs.update(given)

    @property
    def evaluated_step(self) -> int | None:
        return run_of(self.native).state.progress.evaluated_step

    @property
    def log_buffer_is_ready(self) -> bool:
        """Unlike a look at `log_buffer`, this does not wait for the device."""
        return self._log_buffer.ready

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
        values = self._latest_of(native.eval_name if native.mode == "val" else "val")
        return Watched(values, self._record_metric) if values else None

    def _record_metric(self, name: str, value: Any) -> None:
        prefix = self.native.eval_name if self.native.mode == "val" else "val"
        self.native.log({f"{prefix}/{name}": value})

    @property
    def _stop_training(self) -> bool:
        return self.native.stop_reason is not None

    @_stop_training.setter
    def _stop_training(self, stop: bool) -> None:
        if stop:
            self.native.request_stop(f"{self._caller.name} set _stop_training")
        elif self._stop_training:
            requests = run_of(self.native).state.requests  # a pause or a command is not its own
            if str(requests.stop_reason).endswith(" set _stop_training"):
                requests.stop_reason = None

    def get_hook(self, cls: type) -> list[Any]:
        return [hook for hook in self.hooks if isinstance(hook, cls)]

    def visualize(self, results: Any, **options: Any) -> dict[str, Any]:
        """Nothing, until `provide(visualize=...)` brings a function."""
        return {}

    def unwrap_module(self, model: Any) -> Any:
        while hasattr(model, "module"):
            model = model.module
        return model

    def evaluate(self) -> dict[str, float]:
        """Evaluate `val_data` now. All ranks must call it."""
        if self.native.val_data is None:
            raise ConfigError("A hook calls trainer.evaluate(), but fit was given no val_data.")
        if self._stage.startswith("after_train") and is_a(self._caller.hook, "EvaluationHook"):
            run_of(self.native).state.progress.evaluated_step = self.native.step  # once is enough
        results = self.native.evaluate(self.native.val_data)
        return {name.removeprefix("val/"): value for name, value in results.items()}
