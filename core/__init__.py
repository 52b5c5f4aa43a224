"""Write a training hook once; run it on PyTorch, PaddlePaddle and JAX.

The trainers are in `hookcore.backends`, and the built-in hooks in `hookcore.hooks`.
"""

from hookcore import engine as engine  # first: the other modules build on it
from hookcore._checkpoint.policy import CheckpointPolicy
from hookcore._config import HOOKS, build_hooks
from hookcore._data.arrays import ArrayLoader
from hookcore._data.sources import PerRank
from hookcore._driver import Driver
from hookcore._errors import (
    CheckpointError,
    ConfigError,
    HookcoreError,
    HookcoreWarning,
    NonFiniteError,
    Preempted,
    UnsupportedError,
)
from hookcore._every import Every, PeriodicHook
from hookcore._history import History
from hookcore._hook import Hook
from hookcore._metrics import Metrics
from hookcore._monitor import MonitorHook
from hookcore._priority import Priority
from hookcore._probes import ProbeData
from hookcore._trainer import BaseTrainer
from hookcore.engine import UpdateOptions

__version__ = "0.1.0"

__all__ = [
    "HOOKS",
    "ArrayLoader",
    "BaseTrainer",
    "CheckpointError",
    "CheckpointPolicy",
    "ConfigError",
    "Driver",
    "Every",
    "History",
    "Hook",
    "HookcoreError",
    "HookcoreWarning",
    "Metrics",
    "MonitorHook",
    "NonFiniteError",
    "PerRank",
    "PeriodicHook",
    "Preempted",
    "Priority",
    "ProbeData",
    "UnsupportedError",
    "UpdateOptions",
    "build_hooks",
]
