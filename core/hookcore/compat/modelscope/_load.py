"""A modelscope configuration's hooks, in which each stock class says what it becomes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from hookcore import ConfigError
from hookcore._config.arguments import construct, split_entry
from hookcore._config.building import numbered
from hookcore._config.documents import located
from hookcore._config.scalars import is_empty, lookup, match, plain, unknown
from hookcore._config.signatures import signature_of
from hookcore.compat._adapter import is_a
from hookcore.compat._handover import PROVIDES
from hookcore.compat._stock import Options, document_of, section
from hookcore.compat.modelscope import _checkpoints, _loggers, _training
from hookcore.compat.modelscope._hook import HOOKS
from hookcore.compat.modelscope._loading import Loading

_SHORT_FORMS = {
    "train.logging": "TextLoggerHook",
    "train.checkpoint.period": "CheckpointHook",
    "train.checkpoint.best": "BestCkptSaverHook",
    "evaluation.period": "EvaluationHook",
}
_STOCK: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        _checkpoints.CheckpointHook,
        _checkpoints.BestCkptSaverHook,
        _checkpoints.LoadCheckpointHook,
        _loggers.IterTimerHook,
        _loggers.TextLoggerHook,
        _loggers.TensorboardHook,
        _training.EvaluationHook,
        _training.EarlyStopHook,
        _training.OptimizerHook,
        _training.NoneOptimizerHook,
        _training.LrSchedulerHook,
        _training.PlateauLrSchedulerHook,
        _training.NoneLrSchedulerHook,
    )
}
# A registered copy of the partner looks for a hook of the other's class, which ours would not be.
_PARTNERS = {"LrSchedulerHook": "PlateauLrSchedulerHook", "EvaluationHook": "BestCkptSaverHook"}
_REPLACED = {
    "TorchAMPOptimizerHook": 'Pass precision="fp16" to the Trainer.',
    "ApexAMPOptimizerHook": 'Pass precision="fp16" to the Trainer.',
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
        return loader.loading.finish()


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
        self.loading = Loading(document, scheduler)
        self._seen: set[str] = set()
        self._named = {
            match(section(it, "type") if isinstance(it, Mapping) else it, HOOKS.classes)
            for _, it in _entries(document)
        }
        """The registered classes that the configuration names."""

    def add(self, name: str, given: dict[Any, Any], *, steps: bool) -> None:
        """`steps` says that this entry is the one that steps the scheduler."""
        own, stock, loading = match(name, HOOKS.classes), match(name, _STOCK), self.loading
        if own or (stock in _PARTNERS and _PARTNERS[stock] in self._named):
            hook = construct(HOOKS.classes[own] if own else _STOCK[str(stock)], given, {})
            built = [hook]
            if steps or is_a(hook, "LrSchedulerHook"):
                loading.steps_by = "manual"
        elif stock:
            hook = self._stock(stock, given)
            built = hook.as_configured(loading)
        elif match(name, ["DDPHook"]):
            return  # the backend wraps the model
        elif replaced := match(name, _REPLACED):
            raise ConfigError(f"hookcore does not provide {replaced}. {_REPLACED[replaced]}")
        else:
            raise unknown("hook", name, [*HOOKS.classes, *_STOCK])
        setattr(hook, PROVIDES, {"cfg": plain(loading.document)})
        loading.hooks += built

    def _stock(self, name: str, given: dict[Any, Any]) -> Any:
        if name in self._seen and name != "EarlyStopHook":
            raise ConfigError(f"{name} is given twice, counting the short forms. Remove one.")
        self._seen.add(name)
        kind, options = _STOCK[name], Options(given)
        known = signature_of(kind).options
        if "push_to_hub" in known:
            options.refuse("push_to_hub", "Upload from a hook's after_checkpoint.", unless=(False,))
        for option in filter(lambda it: it.choices, known.values()):
            options.choice(option.name, *option.choices)
        options.ignore(*known)
        # The loggers raise in modelscope too. The others take any option there.
        options.finish(None if issubclass(kind, _loggers.LoggerHook) else "modelscope")
        given = {key: it for key, it in given.items() if match(key, known) and not is_empty(it)}
        if name == "CheckpointHook" and not lookup(given, "interval"):
            given["interval"] = 1  # the default of modelscope's trainer, though not of the class
        return construct(kind, given, {})
