"""Every use of the private API of transformers' Trainer. A test pins each."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

TRAIN = "_inner_training_loop"
"""One attempt at training, given the checkpoint's folder as `resume_from_checkpoint`."""
ACT = "_maybe_log_save_evaluate"
"""Serves `control`, after each step and after each epoch."""
SAVE = "_save_checkpoint"
LOAD_RANDOM_STATE = "_load_rng_state"


def act(host: Any, original: Any, call: dict[str, Any]) -> None:
    """Call the method `ACT` with what the call of `TRAIN` was given."""
    trial, ignored = call.get("trial"), call.get("ignore_keys_for_eval")
    original(host._tr_loss, None, host.model_wrapped, trial, host.state.epoch, ignored, time.time())


def checkpoint_folder(host: Any, trial: Any) -> Path:
    return Path(host._get_output_dir(trial=trial), f"checkpoint-{host.state.global_step}")


def prepared(host: Any, batch: Any) -> Any:
    return host._prepare_inputs(batch)


def items_in(host: Any, batches: list[Any]) -> Any:
    """How many labels count in an update, over all ranks if the host averages so."""
    return host._get_num_items_in_batch(batches, host.args.device)
