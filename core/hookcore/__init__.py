"""Write a training hook once; run it on PyTorch, PaddlePaddle and JAX.

The trainers are in `hookcore.backends`, and the built-in hooks in `hookcore.hooks`.
"""

import importlib as _importlib
import typing as _typing

from hookcore._contracts.errors import (
    CheckpointError,
    ConfigError,
    HookcoreError,
    HookcoreWarning,
    NonFiniteError,
    Preempted,
    UnsupportedError,
)
from hookcore._hook.base import Hook
from hookcore._hook.every import Every, PeriodicHook
from hookcore._hook.monitor import MonitorHook
from hookcore._hook.priority import Priority
from hookcore._state.history import History

# These are loaded when first used, so that a file of hooks or a command starts at once.
if _typing.TYPE_CHECKING:
    from hookcore._config import HOOKS, build_hooks
    from hookcore._contracts.options import CheckpointPolicy, UpdateOptions
    from hookcore._data.arrays import ArrayLoader
    from hookcore._data.sources import PerRank
    from hookcore._hook.function import on
    from hookcore._run.driver import Driver
    from hookcore._run.lr_range import LrRange
    from hookcore._state.digests import Digests
    from hookcore._state.metrics import Metrics
    from hookcore._state.weights import Parameter
    from hookcore._trainer import BaseTrainer
    from hookcore.hooks._diagnostics.probes import ProbeData
else:
    _MODULE_OF = {
        "ArrayLoader": "_data.arrays",
        "BaseTrainer": "_trainer",
        "CheckpointPolicy": "_contracts.options",
        "Digests": "_state.digests",
        "LrRange": "_run.lr_range",
        "Driver": "_run.driver",
        "HOOKS": "_config",
        "Metrics": "_state.metrics",
        "Parameter": "_state.weights",
        "PerRank": "_data.sources",
        "ProbeData": "hooks._diagnostics.probes",
        "UpdateOptions": "_contracts.options",
        "build_hooks": "_config",
        "on": "_hook.function",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'hookcore' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"hookcore.{_MODULE_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})


__version__ = "0.1.0"

__all__ = [
    "HOOKS",
    "ArrayLoader",
    "BaseTrainer",
    "CheckpointError",
    "CheckpointPolicy",
    "ConfigError",
    "Digests",
    "Driver",
    "Every",
    "History",
    "Hook",
    "HookcoreError",
    "HookcoreWarning",
    "LrRange",
    "Metrics",
    "MonitorHook",
    "NonFiniteError",
    "Parameter",
    "PerRank",
    "PeriodicHook",
    "Preempted",
    "Priority",
    "ProbeData",
    "UnsupportedError",
    "UpdateOptions",
    "build_hooks",
    "on",
]
