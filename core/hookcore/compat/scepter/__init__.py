"""scepter's hooks and configurations: `from hookcore.compat.scepter import HOOKS, Hook`."""

from hookcore.compat.scepter._checkpoints import CheckpointHook, SafetensorsHook
from hookcore.compat.scepter._config import Config, dict_to_yaml
from hookcore.compat.scepter._files import FS
from hookcore.compat.scepter._helpers import (
    DATASETS,
    LogAgg,
    SwiftModel,
    gather_data,
    plot_multi_curves,
    push_to_hub,
    time_since,
)
from hookcore.compat.scepter._hook import HOOKS, Hook
from hookcore.compat.scepter._load import load_hooks
from hookcore.compat.scepter._loggers import LogHook, ProbeDataHook, TensorboardLogHook, ValLossHook
from hookcore.compat.scepter._probes import ProbeData
from hookcore.compat.scepter._ranks import barrier, we
from hookcore.compat.scepter._training import BackwardHook, DistSamplerHook, LrHook, ModelEmaHook

__all__ = [
    "DATASETS",
    "FS",
    "HOOKS",
    "BackwardHook",
    "CheckpointHook",
    "Config",
    "DistSamplerHook",
    "Hook",
    "LogAgg",
    "LogHook",
    "LrHook",
    "ModelEmaHook",
    "ProbeData",
    "ProbeDataHook",
    "SafetensorsHook",
    "SwiftModel",
    "TensorboardLogHook",
    "ValLossHook",
    "barrier",
    "dict_to_yaml",
    "gather_data",
    "load_hooks",
    "plot_multi_curves",
    "push_to_hub",
    "time_since",
    "we",
]
