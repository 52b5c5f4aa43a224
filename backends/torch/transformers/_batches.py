"""How many examples are in a batch of transformers' Trainer, and what its step has returned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hookcore.tools import leading_size


class Examples:
    """A batch's rows need not be its examples: DPO has two rows for each pair, a collator may
    pack all into one, and GRPO reads the prompts of several steps at once."""

    def __init__(self, native: Any, loader: Any, shares: int, *, training: bool) -> None:
        self._loaders = native.accelerator.gradient_state
        self._shares = shares
        self._steps = getattr(native.args, "steps_per_generation", 1) if training else 1
        total = getattr(loader, "total_batch_size", None)
        self._size = total // self._shares if total else getattr(loader, "batch_size", None)

    def count(self, batch: Any, *, is_latest: bool = True) -> int:
        """`is_latest` says that the loader has given no batch since this one."""
        if isinstance(batch, list) and all(isinstance(it, Mapping) for it in batch):
            return len(batch) // self._steps
        rows = int(leading_size(batch))  # if in doubt the first input's, as in transformers
        if self._size is None:
            return rows
        if is_latest and self._shares == 1 and (rest := self.rest()):
            return rest
        is_packed = rows == 1 and isinstance(batch, Mapping) and "position_ids" in batch
        return self._size if is_packed else min(rows, self._size)

    def rest(self) -> int:
        """Over all ranks, the examples in the loader's last batch if that is short; else 0."""
        return max(0, self._loaders.remainder) if self._loaders.end_of_dataloader else 0


def named_outputs(result: Any, inputs: Any) -> dict[str, Any]:
    """What `compute_loss` has returned, and the labels."""
    loss, outputs = result if isinstance(result, tuple) else (result, {})
    named = dict(outputs) if isinstance(outputs, Mapping) else {"outputs": outputs}
    for cache in ("past_key_values", "cache"):
        named.pop(cache, None)
    return {**labels_in(inputs), **named, **({} if loss is None else {"loss": loss})}


def labels_in(inputs: Any) -> dict[str, Any]:
    has_labels = isinstance(inputs, Mapping) and "labels" in inputs
    return {"labels": inputs["labels"]} if has_labels else {}
