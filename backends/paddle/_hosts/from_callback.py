"""A paddle.callbacks.Callback as a hook."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import callbacks

from hookcore import BaseTrainer, ConfigError, Hook, Priority, UnsupportedError
from hookcore._data.outputs import host_scalar
from hookcore._data.sizes import leading_size
from hookcore.backends.paddle import _private
from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.backends.paddle._hosts.callback import HookCallback
from hookcore.backends.paddle._hosts.engine import _private as _private_engine
from hookcore.backends.paddle._hosts.host import Logs
from hookcore.backends.paddle._hosts.state import (
    apply_reduced_rate,
    callback_state,
    has_patience_left,
    load_callback_state,
)
from hookcore.hooks import LrHook
from hookcore.hosts import length_of

_PROVIDED = ("history", "mode", "network", "optimizer", "parameters", "save", "stop_training")
_EVENT_OF = {
    f"{when}_{mode}_iter": f"on_{theirs}_batch_{edge}"
    for when, edge in (("before", "begin"), ("after", "end"))
    for mode, theirs in (("train", "train"), ("val", "eval"), ("predict", "predict"))
}


def from_callback(
    callback: Any, *, priority: float | str | None = None, name: str | None = None
) -> Hook:
    """Return a hook that runs a `paddle.callbacks.Callback`.

    A batch is one of our iterations. At the end of an epoch or an evaluation, `logs["loss"]`
    is the mean, where Paddle gives the last batch's.

    Args:
        callback: The callback instance.
        priority: By default it runs after ordinary hooks, and so sees what they log.
        name: The key of its state in checkpoints; by default the callback's class name.
    """
    if isinstance(callback, HookCallback):
        raise ConfigError("A HookCallback holds hooks already. Give them to the trainer directly.")
    if not isinstance(callback, callbacks.Callback):
        raise ConfigError(
            f"from_callback takes an instance of paddle.callbacks.Callback, not {callback!r}."
        )
    return _CallbackHook(callback, priority, name or type(callback).__name__)


def _batch_size(data: Any) -> int | None:
    if isinstance(data, list | tuple) and data:
        return leading_size(data[0])
    return getattr(getattr(data, "batch_sampler", None) or data, "batch_size", None)


class _NotProvided(UnsupportedError, AttributeError):
    """Both, so that `hasattr` works."""


class _Model(_private_fit.HasOptimizer):
    """What a callback gets as `self.model`."""

    _trainer: BaseTrainer
    _owner: str

    def __init__(self, trainer: BaseTrainer, owner: str) -> None:
        vars(self).update(
            _trainer=trainer,
            _owner=owner,
            optimizer=trainer.optimizer,
            stop_training=False,
            history=None,
        )

    @property
    def network(self) -> Any:
        return self._trainer.model

    @property
    def mode(self) -> str:
        return {"train": "train", "val": "eval", "predict": "test"}[self._trainer.mode]

    def parameters(self) -> Any:
        return self.network.parameters()

    def save(self, path: Any, training: bool = True) -> None:
        """Write the files of `Model.save`. Other backends write only the weights, as arrays."""
        trainer = self._trainer
        if not training:
            raise self._not_provided("save(training=False)")
        is_native = trainer.backend == "paddle"
        weights = trainer.copy_weights() if is_native else trainer.get_weights()
        if trainer.is_main:
            paddle.save(weights, f"{path}.pdparams")
            if is_native and self.optimizer is not None and self.optimizer.state_dict():
                paddle.save(self.optimizer.state_dict(), f"{path}.pdopt")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else self._not_provided(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("stop_training", "history"):
            raise self._not_provided(f"{name} = ...")
        vars(self)[name] = value
        if name == "stop_training" and value:
            self._trainer.request_stop(f"{self._owner} set stop_training")

    def _not_provided(self, what: str) -> _NotProvided:
        return _NotProvided(
            f"{self._owner} uses model.{what}, which from_callback does not provide. The model has "
            f"{', '.join(_PROVIDED)}. For more, write a hookcore.Hook, which gets the trainer."
        )


class _CallbackHook(Hook):
    priority = Priority.LOW

    def __init__(self, callback: Any, priority: float | str | None, name: str) -> None:
        super().__init__(priority=priority, name=name)
        self.callback = callback
        if isinstance(callback, callbacks.LRScheduler):  # or the default LrHook would step too
            self.owns = LrHook.owns
        self._model: _Model | None = None
        self._names = ["loss"]  # callbacks keep this list, which grows as metrics appear
        self._totals: dict[str, list[float]] = {}
        self._in_epoch = False
        # The Engine's callbacks expect an epoch's end after its evaluation, and with its results.
        self._is_engines = _private_engine.is_engines_own(callback)
        self._waits_for_results = self._is_engines and not isinstance(
            callback, callbacks.LRScheduler | callbacks.ModelCheckpoint
        )
        self._ending: tuple[int, Logs] | None = None
        self._results: tuple[int | None, Logs] = None, {}

    def get_triggered_stages(self) -> list[str]:
        """Logs are read from the device, so a callback without batch methods must not pay."""
        stages = super().get_triggered_stages()
        return [it for it in stages if it not in _EVENT_OF or self._overrides(_EVENT_OF[it])]

    def _overrides(self, event: str) -> bool:
        method = getattr(self.callback, event)
        return getattr(method, "__func__", None) is not getattr(callbacks.Callback, event)

    def after_init(self, trainer: BaseTrainer) -> None:
        callback, is_native = self.callback, trainer.backend == "paddle"
        if isinstance(callback, callbacks.LRScheduler) and not is_native:
            raise UnsupportedError(
                f"{self.name} steps a Paddle scheduler, which a {trainer.backend} optimizer does "
                "not have. Use LrHook."
            )
        if isinstance(callback, callbacks.ReduceLROnPlateau) and (
            not is_native or (trainer.optimizer and _private.owned_scheduler(trainer.optimizer))
        ):
            raise UnsupportedError(
                f"{self.name} needs a Paddle optimizer whose learning rate is a plain number. Use "
                "ReduceLrOnPlateauHook."
            )

    def before_run(self, trainer: BaseTrainer) -> None:
        callback, is_fit = self.callback, trainer.task == "fit"
        steps, total = trainer.iters_per_epoch, trainer.total_iters
        epochs = -(-total // steps) if total and steps else trainer.max_epochs
        if is_fit and epochs is None and isinstance(callback, callbacks.ProgBarLogger):
            raise UnsupportedError(
                f"{self.name} must know the number of epochs. Pass max_epochs, or use ProgressHook."
            )
        if isinstance(callback, callbacks.EarlyStopping) and callback.save_dir is None:
            callback.save_dir = trainer.work_dir and str(trainer.work_dir)
        model = _Model(trainer, self.name)
        callback.set_model(model)
        callback.set_params(
            {
                "batch_size": _batch_size(trainer.train_data) if self._is_engines else None,
                "acc_step": 1,  # a batch here is a whole update
                "epochs": epochs if is_fit else None,
                "steps": steps if is_fit else None,
                "verbose": 0,
                "metrics": self._names,
            }
        )
        trainer.metrics.watch(self.name)
        if is_fit:
            self._model, self._in_epoch = model, False
            self._ending, self._results = None, (None, {})
            callback.on_train_begin(None)

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._in_epoch = False

    def after_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._end_epoch()
            self.callback.on_train_end(self._train_logs(trainer))

    # Training

    def before_train_epoch(self, trainer: BaseTrainer) -> None:
        self._end_epoch()
        self._in_epoch = False
        self._ensure_epoch(trainer, 0)

    def _ensure_epoch(self, trainer: BaseTrainer, finished_iters: int) -> None:
        """A callback expects an epoch's beginning also when the run resumes in the middle."""
        if not self._in_epoch:
            self._in_epoch = True
            self.callback.params["steps"] = trainer.iters_per_epoch
            self.callback.on_epoch_begin(trainer.epoch, None)
            _private_fit.skip_into_epoch(self.callback, finished_iters)

    def before_train_iter(self, trainer: BaseTrainer) -> None:
        self._ensure_epoch(trainer, trainer.inner_iter)
        self.callback.on_train_batch_begin(trainer.inner_iter, {})

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self._ensure_epoch(trainer, trainer.inner_iter)
        self.callback.on_train_batch_end(trainer.inner_iter, self._train_logs(trainer))

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        self._ensure_epoch(trainer, trainer.inner_iter + 1)
        means = trainer.metrics.take(self.name)
        self._ending, self._in_epoch = (trainer.epoch, self._logs(trainer, means, "train/")), False
        if self._results[0] == trainer.step:
            self._end_epoch(self._results[1])
        elif trainer.val_data is None or not self._waits_for_results:
            self._end_epoch()

    def _end_epoch(self, results: Logs | None = None) -> None:
        if self._ending is not None:
            (epoch, logs), self._ending = self._ending, None
            logs.update({f"val_{name}": it for name, it in (results or {}).items()})
            self.callback.on_epoch_end(epoch, logs)

    def _train_logs(self, trainer: BaseTrainer) -> Logs:
        means = trainer.metrics.take(self.name, mode="train", clear=False)
        if "train/loss" in trainer.metrics:
            means["train/loss"] = trainer.metrics.latest("train/loss")
        return self._logs(trainer, means, "train/")

    def _logs(self, trainer: BaseTrainer, values: dict[str, float], prefix: str) -> Logs:
        logs: Logs = {
            name.removeprefix(prefix): it for name, it in values.items() if name.startswith(prefix)
        }
        self._names += [name for name in logs if name not in self._names]
        size = sum(map(leading_size, trainer.batches)) * trainer.world_size
        if self._is_engines:
            self.callback.params["batch_size"] = size
            rate = {"epoch": trainer.epoch, "lr": trainer.lr} if trainer.mode == "train" else {}
            return {**logs, **rate, "step": trainer.inner_iter + 1}
        if "loss" in logs:
            logs["loss"] = [logs["loss"]]
        return {**logs, "step": trainer.inner_iter, "batch_size": size}

    # Evaluation and prediction

    def _is_watched(self, trainer: BaseTrainer) -> bool:
        """Within `fit`, other hooks' evaluations must not count against a patience."""
        return trainer.task != "fit" or trainer.eval_name == "val"

    def before_val_epoch(self, trainer: BaseTrainer) -> None:
        if self._is_watched(trainer):
            self._totals = {}
            is_known = trainer.task == "fit" and trainer.world_size == 1
            steps = length_of(trainer.val_data) if is_known else None
            self.callback.on_eval_begin({"steps": steps, "metrics": self._names})

    def before_val_iter(self, trainer: BaseTrainer) -> None:
        if self._is_watched(trainer):
            self.callback.on_eval_batch_begin(trainer.inner_iter, {})

    def after_val_iter(self, trainer: BaseTrainer) -> None:
        if not self._is_watched(trainer):
            return
        scalars = {it: value for it, value in trainer.outputs.items() if np.ndim(value) == 0}
        read = {name: host_scalar(it) for name, it in trainer.to_numpy(scalars).items()}
        values = {name: it for name, it in read.items() if it is not None}
        weight = values.pop("weight", leading_size(trainer.batch))
        for name in values.keys() - {"loss"}:  # Paddle's metrics are running means
            total = self._totals.setdefault(name, [0.0, 0.0])
            if weight:
                total[:] = total[0] + values[name] * weight, total[1] + weight
            values[name] = total[0] / total[1] if total[1] else values[name]
        self.callback.on_eval_batch_end(trainer.inner_iter, self._logs(trainer, values, ""))

    def after_val_epoch(self, trainer: BaseTrainer) -> None:
        means = trainer.metrics.take(self.name, mode="val")
        if self._is_watched(trainer):
            logs = self._logs(trainer, means, f"{trainer.eval_name}/")
            self.callback.on_eval_end(logs)
            if self._waits_for_results and trainer.task == "fit":
                self._results = trainer.step, logs
                self._end_epoch(logs)
            apply_reduced_rate(self.callback, trainer.optimizer)

    def before_predict_epoch(self, trainer: BaseTrainer) -> None:
        self.callback.on_predict_begin({"steps": None})

    def before_predict_iter(self, trainer: BaseTrainer) -> None:
        self.callback.on_predict_batch_begin(trainer.inner_iter, {})

    def after_predict_iter(self, trainer: BaseTrainer) -> None:
        self.callback.on_predict_batch_end(trainer.inner_iter, self._logs(trainer, {}, ""))

    def after_predict_epoch(self, trainer: BaseTrainer) -> None:
        self.callback.on_predict_end(self._logs(trainer, {}, ""))

    def state_dict(self) -> dict[str, Any]:
        stopped = self._model is not None and bool(self._model.stop_training)
        state = {"callback": callback_state(self.callback), "stopped": stopped}
        if self._waits_for_results:
            state |= {"ending": self._ending, "results": self._results}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_callback_state(self.callback, state["callback"])
        self._ending, self._results = state.get("ending"), state.get("results", (None, {}))
        if self._model is not None and state["stopped"] and not has_patience_left(self.callback):
            self._model.stop_training = True
