"""A scepter configuration's hooks, in which each stock class says what it becomes."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any

from hookcore import ConfigError, hooks
from hookcore._config.arguments import split_entry
from hookcore._config.building import numbered
from hookcore._config.documents import located
from hookcore._config.scalars import is_blank, lookup, match, number_in, plain, unknown
from hookcore.compat._adapter import is_a
from hookcore.compat._handover import PROVIDES
from hookcore.compat._stock import Options, document_of, section
from hookcore.compat.scepter._checkpoints import CheckpointHook, SafetensorsHook
from hookcore.compat.scepter._config import Config, read_config
from hookcore.compat.scepter._hook import HOOKS, Hook, our_priority
from hookcore.compat.scepter._loggers import LogHook, ProbeDataHook, TensorboardLogHook, ValLossHook
from hookcore.compat.scepter._stock import Loading, StockHook, every
from hookcore.compat.scepter._training import BackwardHook, DistSamplerHook, LrHook, ModelEmaHook

_LISTS = {"train": "TRAIN_HOOKS", "eval": "EVAL_HOOKS", "test": "TEST_HOOKS"}
_STOCK: dict[str, type[StockHook]] = {
    kind.__name__: kind
    for kind in (
        BackwardHook,
        CheckpointHook,
        DistSamplerHook,
        LogHook,
        LrHook,
        ModelEmaHook,
        ProbeDataHook,
        SafetensorsHook,
        TensorboardLogHook,
        ValLossHook,
    )
}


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
        by_epochs = solver.take("MAX_EPOCHS", "int", 0) > 0 >= solver.take("MAX_STEPS", "int", 0)
        unit, interval = "epoch" if by_epochs else "iter", solver.take("EVAL_INTERVAL", "int", None)
        self._loading = Loading(scheduler, val_loss_data, unit, interval)
        self._resume_from = solver.take("RESUME_FROM", "str None", None) or None
        self._seen: set[tuple[str, str]] = set()

    def add(self, mode: str, name: str, given: dict[Any, Any]) -> None:
        loading = self._loading
        loading.mode = mode
        if own := match(name, HOOKS.classes):
            loading.hooks.append(self._registered(own, given))
            return
        found = match(name, _STOCK)
        if found is None:
            raise unknown("hook", name, [*HOOKS.classes, *_STOCK])
        if (mode, found) in self._seen:
            raise ConfigError(f"{found} is in this list twice. Remove one.")
        self._seen.add((mode, found))
        stock = _STOCK[found].from_entry(given)
        for hook in stock.as_configured(loading):
            if stock.has_option("PRIORITY"):
                hook.priority = our_priority(stock.priority, found)
            loading.hooks.append(hook)

    def finish(self) -> list[Any]:
        loading = self._loading
        own = loading.earlier(Hook)
        if loading.scheduler is not None and not loading.earlier(hooks.LrHook):
            is_stepped = any(is_a(it, "LrHook", "BackwardHook") for it in own)
            by = "manual" if is_stepped else "iter"
            loading.hooks.append(hooks.LrHook(scheduler=loading.scheduler, by=by))
        for hook in own if self._resume_from else ():
            setattr(hook, PROVIDES, {"resume_from": self._resume_from})
        if self._resume_from and not any(is_a(it, "CheckpointHook") for it in own):
            raise ConfigError(
                "No hook here would load RESUME_FROM. Leave it out, and use "
                "trainer.load_weights(...) or fit(resume=...)."
            )
        if loading.eval_interval is not None:
            loading.hooks.append(hooks.EvalHook(every(loading.eval_interval, loading.unit)))
        return [*loading.hooks, *filter(None, [loading.names])]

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
        return hook.in_mode(self._loading.mode) if isinstance(hook, Hook) else hook
