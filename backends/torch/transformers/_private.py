"""Every use of the private API of transformers' Trainer. A test pins each."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from hookcore.hosts import require_names

TRAIN = "_inner_training_loop"
"""One attempt at training, given the checkpoint's folder as `resume_from_checkpoint`."""
ACT = "_maybe_log_save_evaluate"
"""Serves `control`, after each step and after each epoch."""
SAVE = "_save_checkpoint"
LOAD_RNG_STATE = "_load_rng_state"

_NAMES = (
    *(TRAIN, ACT, SAVE, LOAD_RNG_STATE, "_get_output_dir", "_get_num_items_in_batch"),
    *("evaluation_loop", "get_batch_samples", "training_step", "prediction_step", "compute_loss"),
)


def check(native: Any) -> None:
    from transformers import __version__

    require_names(native, _NAMES, f"the Trainer of transformers {__version__}", "4.57 to 5.27")


def act(native: Any, original: Any, call: dict[str, Any]) -> None:
    """Call the method `ACT`, with no log due, and with what the call of `TRAIN` was given."""
    trial, ignored = call.get("trial"), call.get("ignore_keys_for_eval")
    original(None, None, native.model_wrapped, trial, native.state.epoch, ignored, time.time())


def checkpoint_folder(native: Any, trial: Any, step: int | None = None) -> Path:
    name = f"checkpoint-{native.state.global_step if step is None else step}"
    return Path(native._get_output_dir(trial=trial), name)


def items_in(native: Any, batches: list[Any]) -> Any:
    """How many labels count in an update, over all ranks if the host averages so."""
    return native._get_num_items_in_batch(batches, native.args.device)
