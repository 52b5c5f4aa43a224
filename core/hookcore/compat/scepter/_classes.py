"""scepter's stock hooks, to be used as they are or subclassed."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import hookcore
from hookcore import CheckpointError, ConfigError, UpdateOptions, hooks
from hookcore.compat import _named_files
from hookcore.compat._adapter import first_of, overridden
from hookcore.compat._handover import FOR_THE_UPDATE, trainer_updates
from hookcore.compat._schedulers import set_rates
from hookcore.compat.scepter._config import Config, dict_to_yaml
from hookcore.compat.scepter._files import FS
from hookcore.compat.scepter._helpers import DATASETS, push_to_hub
from hookcore.compat.scepter._hook import Hook

Natives = list[hookcore.Hook]
Earlier = Sequence[hookcore.Hook]


class _Stock(Hook):
    _options: ClassVar[dict[str, Any]] = {}
    """Each key's default. Its value becomes the attribute of its name in lower case."""
    _unused: ClassVar[tuple[str, ...]] = ()
    """scepter's methods that nothing calls here, so that overriding one would change nothing."""

    def __init__(self, cfg: Config | None = None, logger: Any = None) -> None:
        super().__init__(cfg, logger=logger)
        self._cfg = cfg = Config() if cfg is None else cfg
        self.priority = cfg.get("PRIORITY", self.priority)
        for key, default in self._options.items():
            setattr(self, key.lower(), cfg.get(key, default))
        for name in filter(lambda it: hasattr(self, it), self._unused):
            raise ConfigError(
                f"{type(self).__name__}.{name} would never be called: hookcore's own hook does "
                "that work. Start from a copy of scepter's class, with its imports changed."
            )

    def __getattr__(self, name: str) -> Any:  # for type checkers: the options are set by name
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    @classmethod
    def get_config_template(cls) -> str:
        return dict_to_yaml("HOOK", cls.__name__, [cls._options], set_name=True)

    def _is_due(self, solver: Any) -> bool:
        done = solver.total_iter + 1
        return bool(
            solver.is_train_mode and (done % self.interval == 0 or done == solver.max_steps)
        )


class BackwardHook(_Stock):
    """Sets how the trainer makes the update. Under `forward_only` it makes the update, on
    PyTorch, and steps the scheduler."""

    priority = 0
    __hookcore_owns__ = hooks.BackwardHook.owns
    _options: ClassVar[dict[str, Any]] = {
        "GRADIENT_CLIP": -1,
        "ACCUMULATE_STEP": 1,
        "EMPTY_CACHE_STEP": -1,
        "DO_PROFILE": False,
        "PROFILE_WAIT": 1,
        "PROFILE_WARMUP": 1,
        "PROFILE_ACTIVE": 3,
        "REPEAT": 1,
        "PROFILE_DIR": None,
    }
    _unused = ("profile",)

    def __hookcore_natives__(self, earlier: Earlier) -> Natives:
        gap, folder = self.profile_wait + self.profile_warmup, self.profile_dir or "profile"
        window = {"start": gap + 1, "iters": self.profile_active, "repeat": self.repeat or None}
        return [hooks.ProfilerHook(**window, gap=gap, folder=folder)] if self.do_profile else []

    def __hookcore_init__(self, trainer: hookcore.BaseTrainer) -> None:
        if not trainer_updates(trainer):
            return trainer.configure_update(UpdateOptions())
        if overridden(self, BackwardHook, "after_iter", "grad_clip"):
            raise ConfigError(f"{type(self).__name__} has an update of its own. {FOR_THE_UPDATE}")
        norm = self.gradient_clip if self.gradient_clip > 0 else None
        hooks.BackwardHook(self.accumulate_step, norm).after_init(trainer)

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
        if self.empty_cache_step > 0 and solver.total_iter % self.empty_cache_step == 0:
            _named_files.torch().cuda.empty_cache()


class LrHook(_Stock):
    """Warms up, and steps the PyTorch scheduler of `LrHook(by="manual")` after each epoch."""

    priority = 200
    _options: ClassVar[dict[str, Any]] = {
        "WARMUP_FUNC": "linear",
        "WARMUP_EPOCHS": 1,
        "WARMUP_START_LR": 1e-4,
        "SET_BY_EPOCH": True,
    }

    def before_solve(self, solver: Any) -> None:
        if self.warmup_func not in (None, "linear"):
            raise ConfigError(f'WARMUP_FUNC must be "linear" or None, not {self.warmup_func!r}.')
        self._epochs = max(self.warmup_epochs, 0) if self.warmup_func else 0
        scheduler = solver.lr_scheduler
        if self._epochs and scheduler.last_epoch == 0:
            for _ in range(self._epochs):  # the warm-up overlaps the schedule
                scheduler.step()
        self._ends = list(scheduler.get_last_lr())
        self.warmup_end_lr = self._ends[0]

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


class CheckpointHook(_Stock):
    """Writes scepter's files on PyTorch, and has hookcore save a checkpoint to resume from."""

    priority = 300
    _options: ClassVar[dict[str, Any]] = {
        "INTERVAL": 1,
        "SAVE_NAME_PREFIX": "ldm_step",
        "SAVE_LAST": False,
        "SAVE_BEST": False,
        "SAVE_BEST_BY": "",
        "DISABLE_SNAPSHOT": False,
        "PUSH_TO_HUB": False,
    }
    last_ckpt: str | None = None
    _last_best = -math.inf

    def before_solve(self, solver: Any) -> None:
        if self.push_to_hub:
            push_to_hub()
        if solver.resume_from and not FS.exists(solver.resume_from):
            raise CheckpointError(f"There is no checkpoint at {solver.resume_from}.")
        if solver.resume_from:
            solver.load_checkpoint(_named_files.load(solver.resume_from))

    def after_iter(self, solver: Any) -> None:
        if solver.max_epochs == -1 and self._is_due(solver):
            stem = os.path.join(solver.work_dir, "checkpoints", self.save_name_prefix)
            self._save(
                solver, None if self.disable_snapshot else f"{stem}-{solver.total_iter + 1}.pth"
            )
            if self.save_last and self.last_ckpt and solver.total_iter + 1 == solver.max_steps:
                self._link(solver, f"{stem}-last")

    def after_epoch(self, solver: Any) -> None:
        if solver.epoch % self.interval and solver.epoch != solver.max_epochs:
            return
        self._save(solver, os.path.join(solver.work_dir, f"epoch-{solver.epoch:05d}.pth"))
        if self.save_best:
            key, sign = self.save_best_by.lstrip("+-"), -1 if self.save_best_by[:1] == "-" else 1
            means = solver.current_means()
            if key not in means:
                raise ConfigError(f"SAVE_BEST_BY names {key!r}, but there are only {list(means)}.")
            if sign * means[key] > self._last_best:
                self._last_best = sign * means[key]
                self._link(solver, os.path.join(solver.work_dir, "best.pth"))

    def _save(self, solver: Any, path: str | None) -> None:
        solver.native.request_checkpoint()
        if path is not None:
            _named_files.save_named(solver.native, path, lambda _: solver.save_checkpoint())
            self.last_ckpt = path

    def _link(self, solver: Any, path: str) -> None:
        if solver.native.is_main:
            _named_files.link(path, str(self.last_ckpt))

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._last_best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_best = state["best"]


class SafetensorsHook(_Stock):
    """Writes `safetensors/{SAVE_NAME_PREFIX}-{step}.safetensors`."""

    priority = 300
    _options: ClassVar[dict[str, Any]] = {"INTERVAL": 5000, "SAVE_NAME_PREFIX": "ldm_step"}

    def after_iter(self, solver: Any) -> None:
        if self._is_due(solver):
            name = f"{self.save_name_prefix}-{solver.total_iter + 1}.safetensors"
            solver.native.save_weights(os.path.join(solver.work_dir, "safetensors", name))


class DistSamplerHook(_Stock):
    """Gives the epoch to the training data's samplers, as our hook of that name does."""

    priority = 400

    def before_epoch(self, solver: Any) -> None:
        hooks.DistSamplerHook().before_train_epoch(solver.native)


class ModelEmaHook(_Stock):
    """Moves `model.model_ema` towards `model.model`, if `model.use_ema`. It needs PyTorch."""

    _options: ClassVar[dict[str, Any]] = {"BETA": 0.9999}

    def after_iter(self, solver: Any) -> None:
        model = getattr(solver.model, "module", solver.model)
        if model.use_ema:
            self.ema(model.model_ema, model.model, use_fsdp=solver.use_fsdp)

    def ema(self, net_ema: Any, net: Any, use_fsdp: bool = True) -> None:
        weights = getattr(net, "module", net).state_dict()
        for name, average in net_ema.named_parameters():
            average.detach().lerp_(weights[name], 1 - self.beta)


class LogHook(_Stock):
    """Reports through our `LogHook`."""

    _options: ClassVar[dict[str, Any]] = {"LOG_INTERVAL": 10, "SHOW_GPU_MEM": False}

    def __init__(self, cfg: Config | None = None, logger: Any = None) -> None:
        super().__init__(cfg, logger=logger)
        self.interval = self._cfg.get("INTERVAL", self.log_interval)

    def __hookcore_natives__(self, earlier: Earlier) -> Natives:
        self._console = first_of(hooks.LogHook, earlier) or hooks.LogHook(None)
        return [self._console]

    def after_iter(self, solver: Any) -> None:
        if solver.is_train_mode and (solver.iter + 1) % self.interval == 0:
            self._console.on_interval(solver.native)

    def after_all_iter(self, solver: Any) -> None:
        if solver.is_train_mode and solver.iter % self.interval:
            self._console.on_interval(solver.native)


class TensorboardLogHook(_Stock):
    """Reports each iteration through our `TensorboardLogHook`."""

    _options: ClassVar[dict[str, Any]] = {"LOG_DIR": None, "LOG_INTERVAL": 1000}

    def __hookcore_natives__(self, earlier: Earlier) -> Natives:
        board = first_of(hooks.TensorboardLogHook, earlier)
        self._board = board or hooks.TensorboardLogHook(None, log_dir=self.log_dir or None)
        return [self._board]

    def after_iter(self, solver: Any) -> None:
        if solver.is_train_mode:
            self._board.on_interval(solver.native)


class ProbeDataHook(_Stock):
    """Writes `solver.probe_data` into `{mode}_probe/{SAVE_NAME_PREFIX}-{step}`."""

    priority = 1000
    _options: ClassVar[dict[str, Any]] = {
        "PROB_INTERVAL": 1000,
        "SAVE_NAME_PREFIX": "step",
        "SAVE_PROBE_PREFIX": None,
        "SAVE_LAST": False,
        "SAVE_IMAGE_POSTFIX": "jpg",
        "SAVE_VIDEO_POSTFIX": "mp4",
    }

    def get_key_level_prefix(self, key: str, save_folder: str, total_iter: int) -> str:
        own = f"{key.replace('/', '_')}_step_{total_iter}"
        return os.path.join(save_folder, self.save_probe_prefix or own)

    def before_all_iter(self, solver: Any) -> None:
        if solver.is_eval_mode and hasattr(solver, "eval_interval"):
            solver.eval_interval = self.prob_interval

    def after_iter(self, solver: Any) -> None:
        if solver.is_train_mode and solver.total_iter % self.prob_interval == 0:
            self._write(solver, solver.total_iter)

    def after_all_iter(self, solver: Any) -> None:
        if not solver.is_train_mode:
            self._write(solver, solver.native.step)

    def _write(self, solver: Any, step: int) -> None:
        stem = os.path.join(solver.work_dir, f"{solver.mode}_probe", self.save_name_prefix)
        probes, folder = solver.probe_data, f"{stem}-{step}"
        solver.clear_probe()
        if not solver.native.is_main:
            return
        endings = self.save_image_postfix, self.save_video_postfix
        logged = {
            key: probe.to_log(self.get_key_level_prefix(key, folder, step), *endings)
            for key, probe in probes.items()
        }
        kept = {key: it for key, it in logged.items() if it not in ([], {})}
        FS.put_object(json.dumps(kept), os.path.join(folder, "meta.json"))
        if self.save_last and not solver.is_train_mode and step == solver.max_steps:
            _named_files.link(f"{stem}-last", folder)


class ValLossHook(_Stock):
    """Runs our `ValLossHook` on the `dataloader` of what `DATASETS` builds from DATA."""

    priority = 200
    _options: ClassVar[dict[str, Any]] = {
        "VAL_INTERVAL": 1000,
        "VAL_LIMITATION_SIZE": 1_000_000,
        "VAL_SEED": 2025,
        "META_FIELD": ["edit_type", "data_type"],
        "SAVE_FOLDER": "val_loss",
    }
    _unused = ("compute_avg_loss", "save_record", "plot_results")

    def __init__(self, cfg: Config, logger: Any = None) -> None:
        super().__init__(cfg, logger=logger)
        self.data = DATASETS.build(cfg.DATA, logger=logger)

    def __hookcore_natives__(self, earlier: Earlier) -> Natives:
        self._evaluator = hooks.ValLossHook(
            self.data.dataloader,
            None,
            self.val_seed,
            self.meta_field or None,
            max_batches=self.val_limitation_size,
            label=self.save_folder,
        )
        return [self._evaluator]

    def get_val_loss(self, solver: Any, step: int) -> None:
        self._evaluator.on_interval(solver.native)

    def after_iter(self, solver: Any) -> None:
        if solver.is_train_mode and solver.total_iter % self.val_interval == 0:
            self.get_val_loss(solver, solver.total_iter)
