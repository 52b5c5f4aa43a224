"""A modelscope configuration's hooks, with the stock ones mapped onto ours."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hookcore import ConfigError, Every, hooks
from hookcore._config.arguments import construct, split_entry
from hookcore._config.building import numbered
from hookcore._config.documents import located
from hookcore._config.scalars import lookup, match, plain, unknown
from hookcore.compat._adapter import is_a
from hookcore.compat._handover import PROVIDES
from hookcore.compat._stock import Options, document_of, section
from hookcore.compat.modelscope import _mapped
from hookcore.compat.modelscope._hook import HOOKS
from hookcore.compat.modelscope._training import WARMUPS, EvaluationHook, LrSchedulerHook
from hookcore.schedules import Warmup

_SHORT_FORMS = {
    "train.logging": "TextLoggerHook",
    "train.checkpoint.period": "CheckpointHook",
    "train.checkpoint.best": "BestCkptSaverHook",
    "evaluation.period": "EvaluationHook",
}
# A registered copy of the partner looks for a hook of the other's class, which ours would not be.
_PARTNERS: dict[str, tuple[str, type]] = {
    "LrSchedulerHook": ("PlateauLrSchedulerHook", LrSchedulerHook),
    "EvaluationHook": ("BestCkptSaverHook", EvaluationHook),
}
_REPLACED = {
    "TorchAMPOptimizerHook": 'Pass precision="fp16" to the Trainer.',
    "ApexAMPOptimizerHook": 'Pass precision="fp16" to the Trainer.',
    "NoneOptimizerHook": "Give the Trainer a step_fn.",
    "LoadCheckpointHook": "Use fit(resume=...) or trainer.load_weights(...).",
    "DeepspeedHook": "Shard the model with the framework's own tools.",
    "MegatronHook": "Shard the model with the framework's own tools.",
    **dict.fromkeys(
        ("SparsityHook", "SwiftHook", "ClipClampLogitScaleHook"),
        "Register its class with hookcore.compat.modelscope.HOOKS.",
    ),
}


def load_hooks(
    path: str | os.PathLike[str] | Mapping[str, Any], *, scheduler: Any = None
) -> list[Any]:
    """The hooks of `train.hooks` and of the short forms, for `Trainer(hooks=...)`.

    Args:
        path: A JSON or YAML configuration, or its contents as a dict or a `Config`.
        scheduler: The native scheduler that `train.lr_scheduler` describes. The file says when
            it steps, and how it warms up.
    """
    document, name = document_of(path)
    with located(name):
        if section(document, "train") is None and section(document, "evaluation") is None:
            raise ConfigError("There is no 'train' section, which is where the hooks are.")
        loader = _Loader(document, scheduler)
        for where, entry in _entries(document):
            with located(where):
                loader.add(*split_entry(entry), steps=where == "train.lr_scheduler_hook")
        return loader.finish()


def _entries(document: Any) -> Iterator[tuple[str, Any]]:
    for where, entry in numbered(section(document, "train", "hooks")):
        yield f"train.hooks, {where}", entry
    for keys, name in _SHORT_FORMS.items():
        if (options := section(document, *keys.split("."))) is not None:
            yield keys, _entry(keys, name, options)
    for part, name in (("optimizer", "OptimizerHook"), ("lr_scheduler", "LrSchedulerHook")):
        options, hook = (
            section(document, "train", *keys) for keys in ((part, "options"), (f"{part}_hook",))
        )
        if options or hook:
            where = f"train.{part}_hook" if hook else f"train.{part}.options"
            kind = section(hook, "type") if isinstance(hook, Mapping) else None
            if kind and match(kind, HOOKS.classes) and not match(kind, [name]):
                yield where, hook  # it replaces the stock hook, and those options with it
                if not match(kind, ["PlateauLrSchedulerHook"]):
                    continue
                hook = {key: it for key, it in hook.items() if key != lookup(hook, "type")}
            yield where, _entry(where, name, options or {}, hook or {})


def _entry(where: str, name: str, *parts: Any) -> dict[str, Any]:
    if not all(isinstance(part, Mapping) for part in parts):
        raise ConfigError(f"{where} must be a mapping of options.")
    entry = {key: value for part in parts for key, value in part.items()}
    return entry if lookup(entry, "type") else {"type": name, **entry}


class _Loader:
    def __init__(self, document: Any, scheduler: Any) -> None:
        self._document, self._scheduler = document, scheduler
        self._hooks: list[Any] = []
        self._seen: set[str] = set()
        self._saving: dict[str, Any] = {}
        self._by: str | None = "epoch"
        self._warmup: tuple[str, int, float] | None = None
        self._batches = 1
        self._named = {
            match(section(it, "type") if isinstance(it, Mapping) else it, HOOKS.classes)
            for _, it in _entries(document)
        }
        """The registered classes that the configuration names."""
        self._stock: dict[str, Callable[[Options], None]] = {
            "CheckpointHook": self._checkpoint,
            "BestCkptSaverHook": self._best,
            "EvaluationHook": self._evaluation,
            "EarlyStopHook": self._early_stop,
            "TextLoggerHook": self._text_logger,
            "TensorboardHook": self._tensorboard,
            "OptimizerHook": self._optimizer,
            "LrSchedulerHook": self._lr_scheduler,
            "PlateauLrSchedulerHook": self._plateau,
            "NoneLrSchedulerHook": self._no_scheduler,
            "IterTimerHook": lambda options: None,  # every logger reports times
            "DDPHook": lambda options: options.ignore("launcher"),  # the backend wraps the model
        }

    def add(self, name: str, given: dict[Any, Any], *, steps: bool) -> None:
        """`steps` says that this entry is the one that steps the scheduler."""
        own = match(name, HOOKS.classes)
        partner, kind = _PARTNERS.get(match(name, _PARTNERS) or "", (None, None))
        if own or (kind and partner in self._named):
            hook = construct(HOOKS.classes[own] if own else kind, given, {})  # type: ignore[arg-type]
            setattr(hook, PROVIDES, {"cfg": plain(self._document)})
            self._hooks.append(hook)
            if steps or is_a(hook, "LrSchedulerHook"):
                self._seen.add("manual")
        elif stock := match(name, self._stock):
            if stock in self._seen and stock != "EarlyStopHook":
                raise ConfigError(f"{stock} is given twice, counting the short forms. Remove one.")
            self._seen.add(stock)
            options = Options(given)
            self._stock[stock](options)
            # These two raise in modelscope too. The others take any option there.
            options.finish(None if stock in ("TextLoggerHook", "TensorboardHook") else "modelscope")
        elif replaced := match(name, _REPLACED):
            raise ConfigError(f"hookcore does not provide {replaced}. {_REPLACED[replaced]}")
        else:
            raise unknown("hook", name, [*HOOKS.classes, *self._stock])

    def finish(self) -> list[Any]:
        if self._saving:
            self._saving.setdefault("keep", None)
            self._hooks.append(hooks.CheckpointHook(**self._saving))
        if "manual" in self._seen:
            if self._scheduler is not None:
                self._hooks.append(hooks.LrHook(scheduler=self._scheduler, by="manual"))
            return self._hooks
        if self._by is None and self._scheduler is not None:
            raise ConfigError("It does not step a scheduler, so leave out scheduler=....")
        by, warmup = self._by or "epoch", Warmup(0)
        batches = self._batches if by == "iter" else 1
        if self._warmup and self._warmup[0] == "LinearWarmup" and batches == 1:
            warmup = Warmup(self._warmup[1], "factor", factor=self._warmup[2], by=by)
        elif self._warmup:
            self._hooks.append(
                _mapped.WarmupFactor(*self._warmup, batches if by == "iter" else None)
            )
        if self._scheduler is not None or warmup.length or "LrSchedulerHook" in self._seen:
            hook = _mapped.ByBatch(scheduler=self._scheduler, by=by, warmup=warmup, name="LrHook")
            hook.batches = batches
            self._hooks.append(hook)
        return self._hooks

    def _checkpoint(self, options: Options) -> None:
        self._saving["every"] = _interval(options, "save_strategy", 1)  # its trainer's default
        self._saving["keep"] = options.take("max_checkpoint_num", "int", None)
        _where_to_save(options)

    def _best(self, options: Options) -> None:
        monitor, mode = _monitor(options), options.choice("rule", "max", "min")
        keep = options.take("max_checkpoint_num", "int", 1)
        file_name = options.take("save_file_name", "str", None)
        if options.take("save_best", "bool", True):
            self._saving |= {"monitor": monitor, "mode": mode, "keep_best": keep}
            if file_name:
                self._hooks.append(_mapped.NamedBest(monitor, mode, file_name))
        if options.take("restore_best", "bool", False):
            never = sys.maxsize
            self._hooks.append(
                hooks.EarlyStopHook(monitor, mode, never, restore_best=True, name="RestoreBest")
            )
        options.ignore("interval", "save_strategy", "by_epoch")  # as modelscope does
        _where_to_save(options)

    def _evaluation(self, options: Options) -> None:
        self._hooks.append(hooks.EvalHook(_interval(options, "eval_strategy", 1)))
        options.refuse("start_idx", "Call trainer.request_eval() from a hook instead.")

    def _early_stop(self, options: Options) -> None:
        monitor = _monitor(options)
        hook = _mapped.EarlyStop(
            monitor,
            options.choice("rule", "max", "min"),
            options.take("patience", "int", 3),
            options.take("min_delta", "float", 0.0),
            name="EarlyStopHook",
        )
        hook.check_finite = options.take("check_finite", "bool", True)
        if any(isinstance(it, hooks.EarlyStopHook) and it.name == hook.name for it in self._hooks):
            hook.name = f"{hook.name} {monitor}"
        if checks := _interval(options, "early_stop_strategy", 1):
            hook.checks = checks
            self._hooks.append(hook)

    def _text_logger(self, options: Options) -> None:
        self._hooks.append(hooks.LogHook(_logging_interval(options)))
        options.ignore("ignore_rounding_keys", "rounding_digits")
        options.refuse("out_dir", "Logs go into the Trainer's work_dir.")

    def _tensorboard(self, options: Options) -> None:
        folder = options.take("out_dir", "str", None)
        self._hooks.append(hooks.TensorboardLogHook(_logging_interval(options), log_dir=folder))
        options.refuse("skip_keys", "All metrics are written.", unless=([],))

    def _optimizer(self, options: Options) -> None:
        clip, norm = options.take("grad_clip", "dict", None), None
        if clip:
            with located("grad_clip"):
                clipping = Options(clip)
                norm = clipping.take("max_norm", "float")
                clipping.refuse("norm_type", "Gradients are clipped by their L2 norm.", unless=(2,))
                clipping.finish()
        advice = 'Have loss_fn return their sum as "loss".'
        options.refuse("loss_keys", advice, unless=("loss", ["loss"]))
        self._batches = options.take("cumulative_iters", "int", 1)
        self._hooks.append(hooks.BackwardHook(self._batches, norm))

    def _lr_scheduler(self, options: Options) -> None:
        self._by = _unit(options, "lr_strategy")
        if not (given := options.take("warmup", "dict", None)):
            return
        with located("warmup"):
            warmup = Options(given)
            kind, length = warmup.choice("type", *WARMUPS), warmup.take("warmup_iters", "int")
            ratio = warmup.take("warmup_ratio", "float", 0.1)
            warmup.finish()
            if Warmup(length, factor=ratio).length:
                self._warmup = kind, length, ratio

    def _no_scheduler(self, options: Options) -> None:
        self._by = None
        options.ignore("by_epoch", "warmup")

    def _plateau(self, options: Options) -> None:
        self._lr_scheduler(options)
        self._by = None
        with located("train.lr_scheduler"):
            given = Options(section(self._document, "train", "lr_scheduler") or {})
            mode, factor = given.choice("mode", "min", "max"), given.take("factor", "float", 0.1)
            patience = given.take("patience", "int", 10) + 1  # PyTorch waits for one more
            is_absolute = given.choice("threshold_mode", "rel", "abs") == "abs"
            threshold = given.take("threshold", "float", 1e-4)
            cooldown, min_lr = given.take("cooldown", "int", 0), given.take("min_lr", "float", 0.0)
        self._hooks.append(
            hooks.ReduceLrOnPlateauHook(
                _monitor(options), mode, factor, patience, threshold * is_absolute, cooldown, min_lr
            )
        )


def _unit(options: Options, strategy: str) -> str | None:
    named = options.choice(strategy, "by_epoch", "by_step", "no")
    by_epoch = options.take("by_epoch", "bool", None)
    if by_epoch is not None:
        return "epoch" if by_epoch else "iter"
    return {"by_epoch": "epoch", "by_step": "iter"}.get(named)


def _interval(options: Options, strategy: str, default: int) -> Every | None:
    unit, count = _unit(options, strategy), options.take("interval", "int", default)
    return Every(count, unit) if unit and count > 0 else None


def _logging_interval(options: Options) -> int | None:
    options.ignore("by_epoch", "ignore_last", "reset_flag")
    interval: int = options.take("interval", "int", 10)
    return interval if interval > 0 else None


def _monitor(options: Options) -> str:
    return f"val/{options.take('metric_key', 'str')}"


def _where_to_save(options: Options) -> None:
    options.ignore("save_last", "save_trainer_state", "private_hub", "upload_strategy")
    options.ignore("hub_repo_id", "hub_token", "hub_revision")
    options.refuse("push_to_hub", "Upload from a hook's after_checkpoint.", unless=(False,))
    for name in ("save_dir", "output_dir", "output_sub_dir"):
        options.refuse(name, "Checkpoints go into the Trainer's work_dir.")
