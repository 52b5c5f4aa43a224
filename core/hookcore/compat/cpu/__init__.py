"""The hooks of core-pytorch-utils: `from hookcore.compat.cpu import HookBase`."""

from hookcore.compat.cpu._classes import (
    CheckpointHook,
    DistributedHook,
    EvalHook,
    LoggerHook,
    LRUpdateHook,
)
from hookcore.compat.cpu._hook import HookBase
from hookcore.compat.cpu._scheduler import LRWarmupScheduler

__all__ = [
    "CheckpointHook",
    "DistributedHook",
    "EvalHook",
    "HookBase",
    "LRUpdateHook",
    "LRWarmupScheduler",
    "LoggerHook",
]
