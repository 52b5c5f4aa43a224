"""The constants and helpers that modelscope's hooks import."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable
from typing import Any

from hookcore import Priority, UnsupportedError
from hookcore._hook.priority import priority_value
from hookcore.compat._ranks import rank

DEFAULT_REPOSITORY_REVISION = "master"


class _OwnNames(type):
    def __getattr__(cls, name: str) -> str:
        if not name.endswith("Hook"):
            raise AttributeError(name)
        return name


class Hooks(metaclass=_OwnNames):
    """`Hooks.CheckpointHook` is "CheckpointHook", and so on."""


class Pipelines:
    """hookcore has no pipelines, so no task names one."""


class LogKeys:
    ITER, EPOCH, LR, MODE, ETA, MEMORY, LOSS = (
        "iter",
        "epoch",
        "lr",
        "mode",
        "eta",
        "memory",
        "loss",
    )
    ITER_TIME, DATA_LOAD_TIME = "iter_time", "data_load_time"


class ModeKeys:
    TRAIN, EVAL, INFERENCE = "train", "eval", "inference"


class OutputKeys:
    LOSS, LOGITS, SCORES, LABELS = "loss", "logits", "scores", "labels"


class ModelFile:
    CONFIGURATION = "configuration.json"
    TORCH_MODEL_FILE, TORCH_MODEL_BIN_FILE = "pytorch_model.pt", "pytorch_model.bin"
    TRAIN_OUTPUT_DIR, TRAIN_BEST_OUTPUT_DIR = "output", "output_best"


class CheckpointStrategy:
    by_epoch, by_step, no = "by_epoch", "by_step", "no"


EarlyStopStrategy = EvaluationStrategy = LrStrategy = CheckpointStrategy


class UploadStrategy:
    cancel, wait = "cancel", "wait"


class EnhancedEncoder(json.JSONEncoder):
    """Also takes arrays and tensors."""

    def default(self, o: Any) -> Any:
        return o.tolist() if hasattr(o, "tolist") else super().default(o)


def get_priority(priority: int | str | Priority) -> int:
    return int(priority_value(priority, "The hook"))


def get_logger(*arguments: Any, **options: Any) -> logging.Logger:
    """hookcore's logger, whose level and files are set with `logging`."""
    return logging.getLogger("hookcore")


def is_master(group: Any = None) -> bool:
    if group is not None:
        raise UnsupportedError("hookcore has no process groups for is_master. Leave `group` out.")
    return rank() == 0


def master_only(group: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for what only rank 0 is to do."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            return function(*arguments, **options) if is_master(group) else None

        return call

    return decorate


def no_hub(*arguments: Any, **options: Any) -> Any:
    raise UnsupportedError(
        "hookcore uploads nothing to a hub. Turn that option off, and upload from a hook's "
        "after_checkpoint, or use CheckpointHook(remote=...)."
    )


check_model_is_id = no_hub


def push_to_hub_in_queue(queue_name: str, strategy: str = "cancel", **options: Any) -> None:
    """Refuses an upload. `done=True` only closes the queue, which is empty."""
    if not options.get("done"):
        no_hub()


def wait_for_done(queue_name: str) -> None:
    """Returns at once, as no upload is ever queued."""


def strategy_of(named: str | None, by_epoch: bool | None) -> str | None:
    """The older option `by_epoch` overrides a strategy."""
    if by_epoch is None:
        return named
    return CheckpointStrategy.by_epoch if by_epoch else CheckpointStrategy.by_step
