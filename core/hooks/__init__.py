"""The built-in hooks. They use nothing that your own hooks cannot."""

from hookcore.hooks._backward import BackwardHook
from hookcore.hooks._checkpoint import CheckpointHook
from hookcore.hooks._dist_sampler import DistSamplerHook
from hookcore.hooks._early_stop import EarlyStopHook
from hookcore.hooks._ema import ModelEmaHook
from hookcore.hooks._eval import EvalHook
from hookcore.hooks._history import HistoryHook
from hookcore.hooks._log import LogHook
from hookcore.hooks._logger import LoggerHook
from hookcore.hooks._lr import LrHook
from hookcore.hooks._plateau import ReduceLrOnPlateauHook
from hookcore.hooks._progress import ProgressHook
from hookcore.hooks._rollback import RollbackHook
from hookcore.hooks._safetensors import SafetensorsHook

__all__ = [
    "BackwardHook",
    "CheckpointHook",
    "DistSamplerHook",
    "EarlyStopHook",
    "EvalHook",
    "HistoryHook",
    "LogHook",
    "LoggerHook",
    "LrHook",
    "ModelEmaHook",
    "ProgressHook",
    "ReduceLrOnPlateauHook",
    "RollbackHook",
    "SafetensorsHook",
]

_LAZY = {
    "ProbeDataHook": "._probe",
    "ValLossHook": "._val_loss",
    "ProfilerHook": "._profiler",
    "TensorboardLogHook": "._tensorboard",
    "CsvLogHook": "._csv",
    "MlflowHook": "._mlflow",
    "WandbHook": "._wandb",
}


def __getattr__(name: str) -> object:
    import importlib

    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)
