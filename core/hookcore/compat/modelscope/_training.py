"""modelscope's stock hooks for the update, the rate, evaluation and stopping."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import hookcore
from hookcore import ConfigError, Priority, UpdateOptions, hooks
from hookcore._config.documents import located
from hookcore._contracts.errors import one_of, whole_number
from hookcore.compat._adapter import first_of, overridden
from hookcore.compat._handover import FOR_THE_UPDATE, trainer_updates
from hookcore.compat._named_files import torch
from hookcore.compat._schedulers import rates_of, set_rates
from hookcore.compat._stock import Options, not_provided, section
from hookcore.compat.modelscope._checkpoints import score_of
from hookcore.compat.modelscope._hook import Hook
from hookcore.compat.modelscope._loading import Loading, every
from hookcore.compat.modelscope._mapped import WARMUPS, EarlyStop, warmup_factor
from hookcore.compat.modelscope._names import strategy_of


class OptimizerProcessor:
    """The update under `forward_only`, on PyTorch."""

    def initialize_optimizer(self, trainer: Any) -> None:
        trainer.optimizer.zero_grad()

    def before_forward(self, trainer: Any) -> None:
        """For subclasses."""

    def backward(
        self, trainer: Any, loss_keys: Sequence[str], cumulative_iters: int, grad_clip: Any
    ) -> None:
        loss: Any = sum(trainer.train_outputs[key] for key in loss_keys)
        (loss / cumulative_iters).backward()
        if Hook.every_n_iters(trainer, cumulative_iters):
            if grad_clip is not None:
                self.clip_grads(trainer.model.parameters(), **grad_clip)
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()

    @staticmethod
    def clip_grads(params: Any, **clip_args: Any) -> Any:
        return torch().nn.utils.clip_grad_norm_(params, **clip_args)


class OptimizerHook(Hook):
    """Sets how the trainer makes the update; under `forward_only`, it makes the update."""

    PRIORITY = Priority.ABOVE_NORMAL
    __hookcore_owns__ = hooks.BackwardHook.owns

    def __init__(
        self,
        cumulative_iters: int = 1,
        grad_clip: Mapping[str, Any] | None = None,
        loss_keys: str | Sequence[str] = "loss",
        **kwargs: Any,
    ) -> None:
        self.cumulative_iters, self.grad_clip = cumulative_iters, grad_clip
        self.loss_keys = [loss_keys] if isinstance(loss_keys, str) else list(loss_keys)
        self.processor = OptimizerProcessor()

    def set_processor(self, processor: Any) -> None:
        self.processor = processor

    def after_init(self, trainer: Any) -> None:
        if trainer_updates(trainer.native):
            norm = (self.grad_clip or {}).get("max_norm")
            hooks.BackwardHook(self.cumulative_iters, norm).after_init(trainer.native)
        else:
            trainer.native.configure_update(UpdateOptions())

    def before_run(self, trainer: Any) -> None:
        clip = {"max_norm": 0, "norm_type": 2, **(self.grad_clip or {})}
        is_plain = self.loss_keys == ["loss"] and len(clip) == 2 and clip["norm_type"] == 2
        is_plain &= type(self.processor) is OptimizerProcessor
        if not trainer_updates(trainer.native):
            trainer.cumulative_iters = self.cumulative_iters
            self.processor.initialize_optimizer(trainer)
        elif not is_plain or overridden(self, OptimizerHook, "after_train_iter"):
            raise ConfigError(f"{type(self).__name__} has an update of its own. {FOR_THE_UPDATE}")

    def before_train_iter(self, trainer: Any) -> None:
        self.processor.before_forward(trainer)

    def after_train_iter(self, trainer: Any) -> None:
        if not trainer_updates(trainer.native):
            self.processor.backward(trainer, self.loss_keys, self.cumulative_iters, self.grad_clip)

    def as_configured(self, loading: Loading) -> list[Any]:
        norm = None
        if self.grad_clip:
            with located("grad_clip"):
                clipping = Options(self.grad_clip)
                norm = clipping.take("max_norm", "float")
                clipping.refuse("norm_type", "Gradients are clipped by their L2 norm.", unless=(2,))
                clipping.finish()
        if self.loss_keys != ["loss"]:
            raise not_provided("loss_keys", 'Have loss_fn return their sum as "loss".')
        loading.batches = self.cumulative_iters
        return [hooks.BackwardHook(self.cumulative_iters, norm)]


class NoneOptimizerHook(OptimizerHook):
    """Leaves the update to a `step_fn` or to another hook."""

    def after_train_iter(self, trainer: Any) -> None:
        pass

    def as_configured(self, loading: Loading) -> list[Any]:
        return [self]


class _Warmup:
    """As in modelscope, each step of the warm-up starts again from the base rate."""

    def __init__(
        self, type: str, base_scheduler: Any, warmup_iters: int, warmup_ratio: float = 0.1
    ) -> None:
        self._kind, self.warmup_ratio = one_of("The warm-up's type", type, WARMUPS), warmup_ratio
        self.base_scheduler, self.optimizer = base_scheduler, base_scheduler.optimizer
        self.warmup_iters = whole_number("warmup_iters", warmup_iters, minimum=0)
        self.base_lrs = [
            it.setdefault("initial_lr", it["lr"]) for it in self.optimizer.param_groups
        ]
        if base_scheduler.last_epoch == 0 < warmup_iters:  # a restored one has its rate already
            self._scale()

    def step(self, *arguments: Any, **options: Any) -> None:
        if is_warming := self.base_scheduler.last_epoch < self.warmup_iters:
            set_rates(self.optimizer, self.base_lrs)
        self.base_scheduler.step(*arguments, **options)
        if is_warming:
            self._scale(rates_of(self.optimizer))

    def _scale(self, rates: list[float] | None = None) -> None:
        t = self.base_scheduler.last_epoch
        factor = warmup_factor(self._kind, self.warmup_ratio, t, self.warmup_iters)
        set_rates(self.optimizer, [it * factor for it in rates or self.base_lrs])


def build_lr_scheduler(
    cfg: Mapping[str, Any], default_args: Mapping[str, Any] | None = None
) -> Any:
    """One of the three warm-ups around `base_scheduler`, or one of PyTorch's schedulers."""
    options = {**(default_args or {}), **cfg}
    if options["type"].endswith("Warmup"):
        return _Warmup(**options)
    return getattr(torch().optim.lr_scheduler, options.pop("type"))(**options)


class LrSchedulerProcessor:
    """Steps the scheduler for `LrSchedulerHook`."""

    lr_strategy: str | None = None
    warmup_lr_scheduler: Any = None

    def set_lr_strategy(self, lr_strategy: str | None) -> None:
        self.lr_strategy = lr_strategy

    def set_warmup_lr_scheduler(self, warmup_lr_scheduler: Any) -> None:
        self.warmup_lr_scheduler = warmup_lr_scheduler

    def initialize_lr_scheduler(self, trainer: Any) -> None:
        """For subclasses."""

    def step(self, trainer: Any) -> None:
        (self.warmup_lr_scheduler or trainer.lr_scheduler).step()

    def get_current_lr(self, trainer: Any) -> list[float]:
        return rates_of(trainer.optimizer)


class LrSchedulerHook(Hook):
    """Steps the scheduler of `LrHook(by="manual")`."""

    PRIORITY = Priority.LOW

    def __init__(
        self,
        lr_strategy: Literal["by_epoch", "by_step", "no"] = "by_epoch",
        warmup: Mapping[str, Any] | None = None,
        *,
        by_epoch: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self.lr_strategy, self.warmup = strategy_of(lr_strategy, by_epoch), warmup
        self.processor = LrSchedulerProcessor()
        self.warmup_lr_scheduler = None

    def set_processor(self, processor: Any) -> None:
        self.processor = processor

    def before_run(self, trainer: Any) -> None:
        self.processor.set_lr_strategy(self.lr_strategy)
        if self.warmup is not None:
            base = {"base_scheduler": trainer.lr_scheduler}
            self.warmup_lr_scheduler = build_lr_scheduler(self.warmup, base)
            self.processor.set_warmup_lr_scheduler(self.warmup_lr_scheduler)
        self.processor.initialize_lr_scheduler(trainer)

    def after_train_iter(self, trainer: Any) -> None:
        if self.lr_strategy == "by_step" and trainer.iter + 1 >= trainer.cumulative_iters:
            for _ in trainer.native.batches:  # modelscope steps for each batch of an update
                self.processor.step(trainer)

    def after_train_epoch(self, trainer: Any) -> None:
        if self.lr_strategy == "by_epoch":
            self.processor.step(trainer)

    def as_configured(self, loading: Loading) -> list[Any]:
        loading.schedule(self.lr_strategy, self.warmup)
        loading.has_scheduler_hook = True
        return []


class NoneLrSchedulerHook(LrSchedulerHook):
    """Steps nothing."""

    def __init__(self, by_epoch: bool = True, warmup: Any = None) -> None:
        super().__init__("no")

    def as_configured(self, loading: Loading) -> list[Any]:
        loading.schedule(None, None)
        return []


class PlateauLrSchedulerProcessor(LrSchedulerProcessor):
    """Steps with the latest evaluation's `metric_key`."""

    def __init__(self, metric_key: str) -> None:
        self.metric_key = metric_key

    def step(self, trainer: Any) -> None:
        score = score_of(trainer, self.metric_key)
        if score is not None and self.lr_strategy == "by_epoch":
            (self.warmup_lr_scheduler or trainer.lr_scheduler).step(metrics=score)


class PlateauLrSchedulerHook(Hook):
    """Has the run's `LrSchedulerHook` step with `metric_key`."""

    PRIORITY = Priority.LOW

    def __init__(
        self,
        metric_key: str,
        *,
        warmup: Mapping[str, Any] | None = None,
        lr_strategy: Any = None,
        by_epoch: Any = None,
        **kwargs: Any,
    ) -> None:
        """A configuration gives it the options of `LrSchedulerHook` too."""
        self.metric_key, self.warmup = metric_key, warmup

    def register_processor(self, trainer: Any) -> None:
        steppers = trainer.get_hook(LrSchedulerHook)
        if not steppers:
            raise ConfigError("PlateauLrSchedulerHook needs an LrSchedulerHook in the list too.")
        if type(steppers[0].processor) is LrSchedulerProcessor:
            steppers[0].set_processor(PlateauLrSchedulerProcessor(self.metric_key))

    def as_configured(self, loading: Loading) -> list[Any]:
        loading.schedule(None, self.warmup)
        with located("train.lr_scheduler"):
            given = Options(section(loading.document, "train", "lr_scheduler") or {})
            mode, factor = given.choice("mode", "min", "max"), given.take("factor", "float", 0.1)
            patience = given.take("patience", "int", 10) + 1  # PyTorch waits for one more
            is_absolute = given.choice("threshold_mode", "rel", "abs") == "abs"
            delta = given.take("threshold", "float", 1e-4) * is_absolute
            cooldown, min_lr = given.take("cooldown", "int", 0), given.take("min_lr", "float", 0.0)
        monitor = f"val/{self.metric_key}"
        return [
            hooks.ReduceLrOnPlateauHook(monitor, mode, factor, patience, delta, cooldown, min_lr)
        ]


class EvaluationHook(Hook):
    """Evaluates `val_data` inside the stage, so that later hooks have the results."""

    def __init__(
        self,
        interval: int = 1,
        eval_strategy: Literal["by_epoch", "by_step", "no"] | None = "by_epoch",
        start_idx: int | None = None,
        *,
        by_epoch: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self.interval, self.start_idx = interval, start_idx
        self.eval_strategy = strategy_of(eval_strategy, by_epoch)
        self.last_eval_tag: tuple[str | None, int | None] = None, None

    def __hookcore_natives__(self, earlier: Sequence[hookcore.Hook]) -> list[hookcore.Hook]:
        return [first_of(hooks.EvalHook, earlier) or hooks.EvalHook(None)]  # not the default one

    def after_train_iter(self, trainer: Any) -> None:
        if self.eval_strategy == "by_step" and self._should_evaluate(trainer):
            self.do_evaluate(trainer)
            self.last_eval_tag = "iter", trainer.iter

    def after_train_epoch(self, trainer: Any) -> None:
        if self.eval_strategy == "by_epoch" and self._should_evaluate(trainer):
            self.do_evaluate(trainer)
            self.last_eval_tag = "epoch", trainer.epoch

    def _should_evaluate(self, trainer: Any) -> bool:
        done = 1 + (trainer.epoch if self.eval_strategy == "by_epoch" else trainer.iter)
        since = done - (self.start_idx or 0)
        return bool(self.interval > 0 and since >= 0 and since % self.interval == 0)

    def do_evaluate(self, trainer: Any) -> None:
        results = {f"evaluation/{name}": it for name, it in trainer.evaluate().items()}
        dict.update(trainer.log_buffer.output, results)  # they are metrics already
        trainer.log_buffer.ready = True

    def as_configured(self, loading: Loading) -> list[Any]:
        if self.start_idx is not None:
            return [self]
        return [hooks.EvalHook(every(self.interval, self.eval_strategy))]


class EarlyStopHook(Hook):
    """Stops after `patience` checks in a row at which `metric_key` has not improved."""

    PRIORITY = Priority.VERY_LOW

    def __init__(
        self,
        metric_key: str,
        rule: Literal["max", "min"] = "max",
        patience: int = 3,
        min_delta: float = 0.0,
        check_finite: bool = True,
        early_stop_strategy: Literal["by_epoch", "by_step", "no"] = "by_epoch",
        interval: int = 1,
        *,
        by_epoch: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self.metric_key, self.rule = metric_key, one_of("rule", rule, ("max", "min"))
        self.patience, self.min_delta, self.check_finite = patience, min_delta, check_finite
        self.early_stop_strategy = strategy_of(early_stop_strategy, by_epoch)
        self.interval = interval
        self.wait_count, self.best_score = 0, math.inf if rule == "min" else -math.inf

    def before_run(self, trainer: Any) -> None:
        self.logger = trainer.logger

    def after_train_iter(self, trainer: Any) -> None:
        is_due = self.early_stop_strategy == "by_step" and self.every_n_iters(
            trainer, self.interval
        )
        if is_due and self._should_stop(trainer):
            self._stop_training(trainer)

    def after_train_epoch(self, trainer: Any) -> None:
        is_due = self.early_stop_strategy == "by_epoch" and self.every_n_epochs(
            trainer, self.interval
        )
        if is_due and self._should_stop(trainer):
            self._stop_training(trainer)

    def _should_stop(self, trainer: Any) -> bool:
        score = score_of(trainer, self.metric_key)
        if score is None or (self.check_finite and not math.isfinite(score)):
            return score is not None
        gain = (score - self.best_score) * (1 if self.rule == "max" else -1)
        if gain > self.min_delta:
            self.best_score, self.wait_count = score, 0
            return False
        self.wait_count += 1
        return self.wait_count >= self.patience

    def _stop_training(self, trainer: Any) -> None:
        trainer.native.request_stop(f"{type(self).__name__}: {self.metric_key} has not improved")

    def state_dict(self) -> dict[str, Any]:
        return {"wait_count": self.wait_count, "best_score": self.best_score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(
            {it: state_dict[it] for it in state_dict.keys() & self.state_dict().keys()}
        )

    def as_configured(self, loading: Loading) -> list[Any]:
        if (checks := every(self.interval, self.early_stop_strategy)) is None:
            return []
        monitor, name = f"val/{self.metric_key}", "EarlyStopHook"
        if any(isinstance(it, EarlyStop) for it in loading.hooks):
            name += f" {monitor}"
        hook = EarlyStop(monitor, self.rule, self.patience, self.min_delta, name=name)
        hook.checks, hook.check_finite = checks, self.check_finite
        return [hook]
