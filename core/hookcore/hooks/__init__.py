"""The built-in hooks. They use nothing that your own hooks cannot."""

from hookcore.hooks._backward import BackwardHook
from hookcore.hooks._checkpoint import CheckpointHook
from hookcore.hooks._csv import CsvLogHook
from hookcore.hooks._dist_sampler import DistSamplerHook
from hookcore.hooks._early_stop import EarlyStopHook
from hookcore.hooks._ema import ModelEmaHook
from hookcore.hooks._eval import EvalHook
from hookcore.hooks._fingerprint import FingerprintHook
from hookcore.hooks._freeze import FreezeHook
from hookcore.hooks._history import HistoryHook
from hookcore.hooks._layer_stats import LayerStatsHook
from hookcore.hooks._log import LogHook
from hookcore.hooks._logger import LoggerHook
from hookcore.hooks._lr import LrHook
from hookcore.hooks._metric import MetricHook
from hookcore.hooks._mlflow import MlflowHook
from hookcore.hooks._plateau import ReduceLrOnPlateauHook
from hookcore.hooks._prediction_writer import PredictionWriterHook
from hookcore.hooks._probe import ProbeDataHook
from hookcore.hooks._profiler import ProfilerHook
from hookcore.hooks._progress import ProgressHook
from hookcore.hooks._rollback import RollbackHook
from hookcore.hooks._safetensors import SafetensorsHook
from hookcore.hooks._swa import SwaHook
from hookcore.hooks._system_stats import SystemStatsHook
from hookcore.hooks._tensorboard import TensorboardLogHook
from hookcore.hooks._time_limit import TimeLimitHook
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
    "FreezeHook",
    "HistoryHook",
    "LayerStatsHook",
    "LogHook",
    "LoggerHook",
    "LrHook",
    "MetricHook",
    "MlflowHook",
    "ModelEmaHook",
    "PredictionWriterHook",
    "ProbeDataHook",
    "ProfilerHook",
    "ProgressHook",
    "ReduceLrOnPlateauHook",
    "RollbackHook",
    "SafetensorsHook",
    "SwaHook",
    "SystemStatsHook",
    "TensorboardLogHook",
    "TimeLimitHook",
    "ValLossHook",
    "VisualDLHook",
    "WandbHook",
    "WatchdogHook",
]
