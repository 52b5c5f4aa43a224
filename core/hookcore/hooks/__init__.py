"""The built-in hooks. They use nothing that your own hooks cannot."""

from hookcore.hooks._diagnostics.fingerprint import FingerprintHook
from hookcore.hooks._diagnostics.generate import GenerateHook
from hookcore.hooks._diagnostics.layer_stats import LayerStatsHook
from hookcore.hooks._diagnostics.probes.hook import ProbeDataHook
from hookcore.hooks._diagnostics.profiler import ProfilerHook
from hookcore.hooks._diagnostics.system_stats import SystemStatsHook
from hookcore.hooks._diagnostics.throughput import ThroughputHook
from hookcore.hooks._diagnostics.watchdog import WatchdogHook
from hookcore.hooks._evaluation.eval import EvalHook
from hookcore.hooks._evaluation.metric import MetricHook
from hookcore.hooks._evaluation.prediction_writer import PredictionWriterHook
from hookcore.hooks._evaluation.val_loss import ValLossHook
from hookcore.hooks._logging.csv import CsvLogHook
from hookcore.hooks._logging.history import HistoryHook
from hookcore.hooks._logging.log import LogHook
from hookcore.hooks._logging.logger import LoggerHook
from hookcore.hooks._logging.progress import ProgressHook
from hookcore.hooks._logging.tensorboard import TensorboardLogHook
from hookcore.hooks._logging.trackers.mlflow import MlflowHook
from hookcore.hooks._logging.trackers.wandb import WandbHook
from hookcore.hooks._logging.visualdl import VisualDLHook
from hookcore.hooks._saving.checkpoint import CheckpointHook
from hookcore.hooks._saving.pretrained import SavePretrainedHook
from hookcore.hooks._saving.safetensors import SafetensorsHook
from hookcore.hooks._training.backward import BackwardHook
from hookcore.hooks._training.dist_sampler import DistSamplerHook
from hookcore.hooks._training.early_stop import EarlyStopHook
from hookcore.hooks._training.ema import ModelEmaHook
from hookcore.hooks._training.freeze import FreezeHook
from hookcore.hooks._training.lr import LrHook
from hookcore.hooks._training.optuna import OptunaHook
from hookcore.hooks._training.plateau import ReduceLrOnPlateauHook
from hookcore.hooks._training.rollback import RollbackHook
from hookcore.hooks._training.swa import SwaHook
from hookcore.hooks._training.time_limit import TimeLimitHook

__all__ = [
    "BackwardHook",
    "CheckpointHook",
    "CsvLogHook",
    "DistSamplerHook",
    "EarlyStopHook",
    "EvalHook",
    "FingerprintHook",
    "FreezeHook",
    "GenerateHook",
    "HistoryHook",
    "LayerStatsHook",
    "LogHook",
    "LoggerHook",
    "LrHook",
    "MetricHook",
    "MlflowHook",
    "ModelEmaHook",
    "OptunaHook",
    "PredictionWriterHook",
    "ProbeDataHook",
    "ProfilerHook",
    "ProgressHook",
    "ReduceLrOnPlateauHook",
    "RollbackHook",
    "SafetensorsHook",
    "SavePretrainedHook",
    "SwaHook",
    "SystemStatsHook",
    "TensorboardLogHook",
    "ThroughputHook",
    "TimeLimitHook",
    "ValLossHook",
    "VisualDLHook",
    "WandbHook",
    "WatchdogHook",
]
