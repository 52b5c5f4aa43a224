"""A scepter configuration's hooks, with the stock ones mapped onto ours."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import hookcore
from hookcore import ConfigError, Every, hooks
from hookcore._config.arguments import split_entry
from hookcore._config.building import numbered
from hookcore._config.documents import located
from hookcore._config.scalars import is_blank, lookup, match, number_in, plain, unknown
from hookcore.compat._adapter import is_a
from hookcore.compat._handover import PROVIDES
from hookcore.compat._named_files import link
from hookcore.compat._stock import Options, document_of, section
from hookcore.compat.scepter._config import Config, read_config
from hookcore.compat.scepter._hook import HOOKS, Hook, our_priority
from hookcore.schedules import Warmup

_LISTS = {"train": "TRAIN_HOOKS", "eval": "EVAL_HOOKS", "test": "TEST_HOOKS"}


def load_hooks(
    path: str | os.PathLike[str] | Mapping[str, Any] | Config,
    *,
    scheduler: Any = None,
    val_loss_data: Any = None,
) -> list[Any]:
    """The SOLVER's TRAIN_HOOKS, EVAL_HOOKS and TEST_HOOKS, for `Trainer(hooks=...)`.

    Args:
        path: A YAML or JSON configuration, or its contents as a dict or a `Config`.
        scheduler: The native scheduler that LR_SCHEDULER describes. It steps after each update,
            unless an LrHook says otherwise.
        val_loss_data: The batches that a ValLossHook's DATA describes.
    """
    document, name = document_of(path, read_config)
    with located(name):
        solver = section(document, "SOLVER")
        if not isinstance(solver, dict):
            raise ConfigError("There is no SOLVER section, which is where the hooks are.")
        for key in solver:
            if key.upper().endswith(("HOOK", "HOOKS")) and not match(key, _LISTS.values()):
                raise unknown("list of hooks", key, _LISTS.values())
        with located("SOLVER"):
            loader = _Loader(Options(solver), scheduler, val_loss_data)
        for mode, name in _LISTS.items():
            with located(f"SOLVER.{name}"):
                for where, entry in numbered(section(solver, name), "NAME"):
                    with located(where):
                        loader.add(mode, *split_entry(entry, "NAME"))
        return loader.finish()


class _Loader:
    def __init__(self, solver: Options, scheduler: Any, val_loss_data: Any) -> None:
        self._scheduler, self._val_loss_data = scheduler, val_loss_data
        by_epochs = solver.take("MAX_EPOCHS", "int", 0) > 0 >= solver.take("MAX_STEPS", "int", 0)
        self._unit = "epoch" if by_epochs else "iter"
        self._eval_interval = solver.take("EVAL_INTERVAL", "int", None)
        self._resume_from = solver.take("RESUME_FROM", "str None", None) or None
        self._names: _Names | None = None
        self._hooks: list[Any] = []
        self._seen: set[tuple[str, str]] = set()
        self._mode = "train"
        self._stock: dict[str, Callable[[Options], hookcore.Hook | None]] = {
            "BackwardHook": self._backward,
            "CheckpointHook": self._checkpoint,
            "DistSamplerHook": lambda options: hooks.DistSamplerHook(),
            "LogHook": self._log,
            "LrHook": self._lr,
            "ModelEmaHook": self._ema,
            "ProbeDataHook": self._probe,
            "SafetensorsHook": self._safetensors,
            "TensorboardLogHook": self._tensorboard,
            "ValLossHook": self._val_loss,
        }

    def add(self, mode: str, name: str, given: dict[Any, Any]) -> None:
        self._mode = mode
        if own := match(name, HOOKS.classes):
            self._hooks.append(self._registered(own, given))
            return
        stock = match(name, self._stock)
        if stock is None:
            raise unknown("hook", name, [*HOOKS.classes, *self._stock])
        if (mode, stock) in self._seen:
            raise ConfigError(f"{stock} is in this list twice. Remove one.")
        self._seen.add((mode, stock))
        options = Options(given)
        priority = options.take("PRIORITY", "float", None)
        hook = self._stock[stock](options)
        options.finish()
        # One of ours serves every mode, so the first entry of a kind stands for the others.
        if hook is not None and (stock == "ProbeDataHook" or not self._earlier(type(hook))):
            if priority is not None:
                hook.priority = our_priority(priority, stock)
            self._hooks.append(hook)

    def finish(self) -> list[Any]:
        own = self._earlier(Hook)
        if self._scheduler is not None and not self._earlier(hooks.LrHook):
            is_stepped = any(is_a(it, "LrHook", "BackwardHook") for it in own)
            by = "manual" if is_stepped else "iter"
            self._hooks.append(hooks.LrHook(scheduler=self._scheduler, by=by))
        for hook in own if self._resume_from else ():
            setattr(hook, PROVIDES, {"resume_from": self._resume_from})
        if self._resume_from and not any(is_a(it, "CheckpointHook") for it in own):
            raise ConfigError(
                "No hook here would load RESUME_FROM. Leave it out, and use "
                "trainer.load_weights(...) or fit(resume=...)."
            )
        if self._eval_interval is not None:
            self._hooks.append(hooks.EvalHook(_every(self._eval_interval, self._unit)))
        return [*self._hooks, *filter(None, [self._names])]

    def _earlier(self, kind: type) -> list[Any]:
        return [hook for hook in self._hooks if isinstance(hook, kind)]

    def _registered(self, name: str, given: dict[Any, Any]) -> Any:
        kind = HOOKS.classes[name]
        values = {key: plain(value) for key, value in given.items() if not is_blank(value)}
        # A quoted number is a number where the hook's own template has one.
        described = getattr(kind, "para_dict", None) or {}
        for options in described if isinstance(described, list) else [described]:
            for option, about in options.items():
                key = lookup(values, option)
                default = isinstance(about, dict) and about.get("value")
                if type(default) in (int, float) and isinstance(values.get(key), str):
                    number = number_in(values[key])
                    values[key] = values[key] if number is None else number
        hook = HOOKS.build(Config({"NAME": name, **values}), logging.getLogger("hookcore"))
        return hook.in_mode(self._mode) if isinstance(hook, Hook) else hook

    def _backward(self, options: Options) -> hookcore.Hook:
        clip = options.take("GRADIENT_CLIP", "float", -1)
        options.refuse("EMPTY_CACHE_STEP", "Empty the cache from a hook.", unless=(-1, 0))
        wait, warmup = (options.take(f"PROFILE_{it}", "int", 1) for it in ("WAIT", "WARMUP"))
        window = {
            "start": wait + warmup + 1,
            "iters": options.take("PROFILE_ACTIVE", "int", 3),
            "repeat": options.take("REPEAT", "int", 1) or None,
            "gap": wait + warmup,
            "folder": options.take("PROFILE_DIR", "str", None) or "profile",
        }
        if options.take("DO_PROFILE", "bool", False):
            self._hooks.append(hooks.ProfilerHook(**window))
        accumulate = options.take("ACCUMULATE_STEP", "int", 1)
        return hooks.BackwardHook(accumulate, clip if clip > 0 else None)

    def _checkpoint(self, options: Options) -> hookcore.Hook:
        every = _every(options.take("INTERVAL", "int", 1), self._unit)
        options.ignore("DISABLE_SNAPSHOT")
        prefix, last = (
            options.take("SAVE_NAME_PREFIX", "str", ""),
            options.take("SAVE_LAST", "bool", False),
        )
        if (prefix or last) and self._unit == "iter":
            self._names = _Names(prefix or "ldm_step", last)
        options.ignore("HUB_MODEL_ID", "HUB_PRIVATE")
        options.refuse("PUSH_TO_HUB", "Upload from a hook's after_checkpoint.", unless=(False,))
        by, monitor, mode = options.take("SAVE_BEST_BY", "str", ""), None, None
        if options.take("SAVE_BEST", "bool", False):
            if not by.lstrip("+-"):
                raise ConfigError('SAVE_BEST needs SAVE_BEST_BY, such as "+accuracy" or "-loss".')
            monitor, mode = f"val/{by.lstrip('+-')}", "min" if by.startswith("-") else "max"
        for earlier in self._earlier(hooks.CheckpointHook) if monitor else ():
            earlier.monitor, earlier.mode = monitor, mode
        return hooks.CheckpointHook(every, None, monitor, mode)

    def _log(self, options: Options) -> hookcore.Hook | None:
        options.ignore("SHOW_GPU_MEM")  # shown whenever there is an accelerator
        interval = options.take("INTERVAL", "int", options.take("LOG_INTERVAL", "int", 10))
        return hooks.LogHook(_every(interval)) if self._mode == "train" else None

    def _tensorboard(self, options: Options) -> hookcore.Hook:
        options.ignore("LOG_INTERVAL", "INTERVAL")  # in scepter they only say when to flush
        folder = options.take("LOG_DIR", "str", None) or None
        return hooks.TensorboardLogHook(1 if self._mode == "train" else None, log_dir=folder)

    def _lr(self, options: Options) -> hookcore.Hook:
        kind = _LrHook if options.take("SET_BY_EPOCH", "bool", True) else _SmoothLrHook
        curve = options.take("WARMUP_FUNC", "str None", "linear")
        if curve is not None and not match(curve, ["linear"]):
            raise unknown("WARMUP_FUNC", curve, ["linear"])
        epochs = options.take("WARMUP_EPOCHS", "int", 1)
        start = options.take("WARMUP_START_LR", "float", 1e-4)
        mode = "fix" if self._scheduler is None else "auto"
        warmup = Warmup(max(epochs, 0) if curve else 0, mode, init_lr=start, by="epoch")
        return kind(scheduler=self._scheduler, by="epoch", warmup=warmup, name="LrHook")

    def _ema(self, options: Options) -> hookcore.Hook:
        decay = options.take("BETA", "float", 0.9999)
        return hooks.ModelEmaHook(decay, evaluate=False, priority=our_priority(100, "ModelEmaHook"))

    def _safetensors(self, options: Options) -> hookcore.Hook:
        every = _every(options.take("INTERVAL", "int", 5000))
        prefix = options.take("SAVE_NAME_PREFIX", "str", "ldm_step")
        return hooks.SafetensorsHook(every, prefix=prefix)

    def _probe(self, options: Options) -> hookcore.Hook | None:
        interval = options.take("PROB_INTERVAL", "int", 1000)
        options.ignore("SAVE_PROBE_PREFIX")  # each probe's files are named after its key
        modes = {"train": ("train",), "eval": ("val",), "test": ("val", "predict")}[self._mode]
        earlier = self._earlier(hooks.ProbeDataHook)
        hook = hooks.ProbeDataHook(
            _every(interval),
            options.take("SAVE_NAME_PREFIX", "str", "step"),
            options.take("SAVE_LAST", "bool", False),
            image_format=options.take("SAVE_IMAGE_POSTFIX", "str", "jpg").lower(),
            video_format=options.take("SAVE_VIDEO_POSTFIX", "str", "mp4").lower(),
            modes=modes[1:] if any("val" in it.modes for it in earlier) else modes,
            name=f"ProbeDataHook {self._mode}" if earlier else None,
        )
        if self._mode == "eval" and self._unit == "iter":  # as in scepter, it sets the interval
            self._eval_interval = interval
        return hook

    def _val_loss(self, options: Options) -> hookcore.Hook:
        options.ignore("DATA", "VAL_DIM")
        if self._val_loss_data is None:
            raise ConfigError(
                "hookcore does not build datasets from DATA. Pass the batches as "
                "load_hooks(..., val_loss_data=...)."
            )
        fields = options.take("META_FIELD", "list []str str", ["edit_type", "data_type"])
        return hooks.ValLossHook(
            self._val_loss_data,
            _every(options.take("VAL_INTERVAL", "int", 1000)),
            options.take("VAL_SEED", "int", 2025),
            fields or None,
            max_batches=options.take("VAL_LIMITATION_SIZE", "int", None),
            at_start=True,
            label=options.take("SAVE_FOLDER", "str", "val_loss"),
        )


class _Names(hookcore.Hook):
    """Links `{prefix}-{step}`, and `{prefix}-last`, to each checkpoint."""

    def __init__(self, prefix: str, last: bool) -> None:
        super().__init__(name="CheckpointNames")
        self._prefix, self._last = prefix, last

    def after_checkpoint(self, trainer: hookcore.BaseTrainer, path: Path) -> None:
        step = int(path.name.rpartition("-")[2])
        for ending in (step, *["last"] * self._last) if trainer.is_main else ():
            # A name that the store would take for one of its own checkpoints is one already.
            if (own := path.with_name(f"{self._prefix}-{ending}")) != path:
                link(own, path)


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


def _every(count: int, unit: str = "iter") -> Every | None:
    return Every(count, unit) if count > 0 else None
