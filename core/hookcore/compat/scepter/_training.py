"""scepter's stock hooks for the update, the learning rate, samplers and EMA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import hookcore
from hookcore import ConfigError, UpdateOptions, hooks
from hookcore._config.scalars import match, unknown
from hookcore.compat import _named_files
from hookcore.compat._adapter import overridden
from hookcore.compat._handover import FOR_THE_UPDATE, trainer_updates
from hookcore.compat._schedulers import set_rates
from hookcore.compat.scepter._hook import our_priority
from hookcore.compat.scepter._stock import Loading, StockHook, Table
from hookcore.schedules import Warmup


class BackwardHook(StockHook):
    """Sets how the trainer makes the update. Under `forward_only` it makes the update, on
    PyTorch, and steps the scheduler."""

    priority = 0
    __hookcore_owns__ = hooks.BackwardHook.owns
    _options: ClassVar[Table] = {
        "GRADIENT_CLIP": ("float", -1),
        "ACCUMULATE_STEP": ("int", 1),
        "EMPTY_CACHE_STEP": ("int", -1),
        "DO_PROFILE": ("bool", False),
        "PROFILE_WAIT": ("int", 1),
        "PROFILE_WARMUP": ("int", 1),
        "PROFILE_ACTIVE": ("int", 3),
        "REPEAT": ("int", 1),
        "PROFILE_DIR": ("str", None),
    }
    _unused = ("profile",)

    def __hookcore_natives__(self, earlier: Sequence[hookcore.Hook]) -> list[hookcore.Hook]:
        gap, folder = self.profile_wait + self.profile_warmup, self.profile_dir or "profile"
        window = {"start": gap + 1, "iters": self.profile_active, "repeat": self.repeat or None}
        natives: list[hookcore.Hook] = []
        if self.do_profile:
            natives.append(hooks.ProfilerHook(**window, gap=gap, folder=folder))
        if self.empty_cache_step > 0:
            natives.append(_EmptyCache(self.empty_cache_step))
        return natives

    def __hookcore_init__(self, trainer: hookcore.BaseTrainer) -> None:
        if not trainer_updates(trainer):
            return trainer.configure_update(UpdateOptions())
        if overridden(self, BackwardHook, "after_iter", "grad_clip"):
            raise ConfigError(f"{type(self).__name__} has an update of its own. {FOR_THE_UPDATE}")
        self._backward_hook().after_init(trainer)

    def _backward_hook(self) -> hooks.BackwardHook:
        norm = self.gradient_clip if self.gradient_clip > 0 else None
        return hooks.BackwardHook(self.accumulate_step, norm)

    def grad_clip(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            _named_files.torch().nn.utils.clip_grad_norm_(group["params"], self.gradient_clip)

    def after_iter(self, solver: Any) -> None:
        if not solver.is_train_mode:
            return
        if not trainer_updates(solver.native):
            (solver.loss / self.accumulate_step).backward()
            solver.loss = None
            solver.backward_step = (solver.total_iter + 1) % self.accumulate_step == 0
            if solver.backward_step:
                if self.gradient_clip > 0:
                    self.grad_clip(solver.optimizer)
                solver.optimizer.step()
                solver.optimizer.zero_grad()
        if solver.backward_step and solver.steps_scheduler:
            solver.lr_scheduler.step()

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        loading.hooks += self.__hookcore_natives__(())  # these keep their own priorities
        return loading.once(self._backward_hook())


class _EmptyCache(hookcore.Hook):
    def __init__(self, interval: int) -> None:
        super().__init__(name="EmptyCache")
        self._interval = interval

    def after_train_iter(self, trainer: hookcore.BaseTrainer) -> None:
        if trainer.backend == "torch" and trainer.iter % self._interval == 0:
            _named_files.torch().cuda.empty_cache()


class LrHook(StockHook):
    """Warms up, and steps the PyTorch scheduler of `LrHook(by="manual")` after each epoch."""

    priority = 200
    _options: ClassVar[Table] = {
        "WARMUP_FUNC": ("str None", "linear"),
        "WARMUP_EPOCHS": ("int", 1),
        "WARMUP_START_LR": ("float", 1e-4),
        "SET_BY_EPOCH": ("bool", True),
    }

    def before_solve(self, solver: Any) -> None:
        self._epochs = self._length()
        scheduler = solver.lr_scheduler
        if self._epochs and scheduler.last_epoch == 0:
            for _ in range(self._epochs):  # the warm-up overlaps the schedule
                scheduler.step()
        self._ends = list(scheduler.get_last_lr())
        self.warmup_end_lr = self._ends[0]

    def _length(self) -> int:
        """Of the warm-up, in epochs."""
        if self.warmup_func is not None and not match(self.warmup_func, ["linear"]):
            raise unknown("WARMUP_FUNC", self.warmup_func, ["linear"])
        return max(self.warmup_epochs, 0) if self.warmup_func else 0

    def _get_warmup_lr(self, cur_epoch: float) -> float:
        start = self.warmup_start_lr
        return float(start + (self.warmup_end_lr - start) * cur_epoch / self.warmup_epochs)

    def before_iter(self, solver: Any) -> None:
        done = solver.epoch - 1
        if solver.is_train_mode and done < self._epochs:
            inner = 0 if self.set_by_epoch else solver.native.inner_iter / solver.epoch_max_iter
            set_rates(solver.optimizer, [self._get_warmup_lr(done + inner)] * len(self._ends))

    def after_epoch(self, solver: Any) -> None:
        if solver.is_train_mode and solver.epoch > self._epochs:
            solver.lr_scheduler.step()
        elif solver.is_train_mode and solver.epoch == self._epochs:
            set_rates(solver.optimizer, self._ends)

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        kind = _LrHook if self.set_by_epoch else _SmoothLrHook
        mode = "fix" if loading.scheduler is None else "auto"
        warmup = Warmup(self._length(), mode, init_lr=self.warmup_start_lr, by="epoch")
        return loading.once(
            kind(scheduler=loading.scheduler, by="epoch", warmup=warmup, name="LrHook")
        )


class _LrHook(hooks.LrHook):
    """Warms up from one rate for all groups, to the scheduler's at the warm-up's end."""

    def _rates_at_warmup_ends(self, trainer: hookcore.BaseTrainer) -> list[list[float]]:
        _, ends = super()._rates_at_warmup_ends(trainer)
        return [[self.warmup.init_lr] * len(ends), ends]


class _SmoothLrHook(_LrHook):
    """Warms up at every update, over a length that is given in epochs."""

    _epochs: int | None = None

    def before_run(self, trainer: hookcore.BaseTrainer) -> None:
        if trainer.task == "fit" and self.warmup.length:
            if trainer.iters_per_epoch is None:
                raise ConfigError("LrHook's SET_BY_EPOCH: false needs data that has a length.")
            self._epochs = self._epochs or self.warmup.length
            length = self._epochs * trainer.iters_per_epoch
            self.warmup = Warmup(length, self.warmup.mode, init_lr=self.warmup.init_lr)
        super().before_run(trainer)


class DistSamplerHook(StockHook):
    """Gives the epoch to the training data's samplers, as our hook of that name does."""

    priority = 400

    def before_epoch(self, solver: Any) -> None:
        hooks.DistSamplerHook().before_train_epoch(solver.native)

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        return loading.once(hooks.DistSamplerHook())


class ModelEmaHook(StockHook):
    """Moves `model.model_ema` towards `model.model`, if `model.use_ema`. It needs PyTorch."""

    _options: ClassVar[Table] = {"BETA": ("float", 0.9999)}

    def after_iter(self, solver: Any) -> None:
        model = getattr(solver.model, "module", solver.model)
        if model.use_ema:
            self.ema(model.model_ema, model.model, use_fsdp=solver.use_fsdp)

    def ema(self, net_ema: Any, net: Any, use_fsdp: bool = True) -> None:
        weights = getattr(net, "module", net).state_dict()
        for name, average in net_ema.named_parameters():
            average.detach().lerp_(weights[name], 1 - self.beta)

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        priority = our_priority(self.priority, "ModelEmaHook")
        return loading.once(hooks.ModelEmaHook(self.beta, evaluate=False, priority=priority))
