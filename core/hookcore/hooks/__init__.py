"""The built-in hooks. They use nothing that your own hooks cannot."""

from hookcore.hooks._backward import BackwardHook
from hookcore.hooks._checkpoint import CheckpointHook
from hookcore.hooks._csv import CsvLogHook
from hookcore.hooks._dist_sampler import DistSamplerHook
from hookcore.hooks._early_stop import EarlyStopHook
from hookcore.hooks._ema import ModelEmaHook
from hookcore.hooks._eval import EvalHook
from hookcore.hooks._fingerprint import FingerprintHook
from hookcore.hooks._history import HistoryHook
from hookcore.hooks._log import LogHook
from hookcore.hooks._logger import LoggerHook
from hookcore.hooks._lr import LrHook
from hookcore.hooks._metric import MetricHook
from hookcore.hooks._mlflow import MlflowHook
from hookcore.hooks._plateau import ReduceLrOnPlateauHook
from hookcore.hooks._probe import ProbeDataHook
from hookcore.hooks._profiler import ProfilerHook
from hookcore.hooks._progress import ProgressHook
from hookcore.hooks._rollback import RollbackHook
from hookcore.hooks._safetensors import SafetensorsHook
from hookcore.hooks._tensorboard import TensorboardLogHook
from hookcore.hooks._val_loss import ValLossHook
from hookcore.hooks._visualdl import VisualDLHook
from hookcore.hooks._wandb import WandbHook
from hookcore.hooks._watchdog import WatchdogHook

__all__ = [
    "BackwardHook",
    "CheckpointHook",
    "CsvLogHook",
    "DistSamplerHook",
    "EarlyStopHook",
    "EvalHook",
    "FingerprintHook",
    "HistoryHook",
    "LogHook",
    "LoggerHook",
    "LrHook",
    "MetricHook",
    "MlflowHook",
    "ModelEmaHook",
    "ProbeDataHook",
    "ProfilerHook",
    "ProgressHook",
    "ReduceLrOnPlateauHook",
    "RollbackHook",
    "SafetensorsHook",
    "TensorboardLogHook",
    "ValLossHook",
    "VisualDLHook",
    "WandbHook",
    "WatchdogHook",
]
