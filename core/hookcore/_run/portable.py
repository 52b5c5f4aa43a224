"""A run's state for another trainer's checkpoint, in a form whose loading runs no code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from hookcore._checkpoint.codec import Encoder, decode
from hookcore._contracts.contents import Contents, Members
from hookcore._contracts.errors import CheckpointError
from hookcore._contracts.protocols import Tensors
from hookcore._state.metrics import MetricRecorder
from hookcore._state.progress import Progress

_FORMAT = 3


def packed(contents: Contents, tensors: Tensors) -> dict[str, Any]:
    shared, own = (_packed(half, tensors) for half in contents)
    return {"format": _FORMAT, "shared": shared, "own": own}


def _packed(parts: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
    encoder = Encoder(tensors)
    tree = {
        name: {key: encoder.encode(it, part.label.format(key)) for key, it in part.items()}
        if isinstance(part, Members)
        else encoder.encode(part, name)
        for name, part in parts.items()
    }
    return {"json": json.dumps(tree), "arrays": encoder.arrays, "tensors": encoder.tensors}


def parts_in(
    given: Mapping[str, Any], tensors: Tensors, world_size: int, only: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The named parts, from any of the forms that `drive` takes as `resume`.

    With `only`, others than those and the world size may be left out.
    """
    if "position" in given:
        step, epochs, in_epoch = given["position"]
        return _only_counters(step, epochs, in_epoch, tensors) | {"world size": world_size}
    if "format" not in given:
        return dict(given)
    if given["format"] > _FORMAT:
        raise CheckpointError("The hooks' state was saved by a later hookcore. Upgrade it.")
    parts = Contents(*(_unpacked(given[it], tensors, only) for it in ("shared", "own"))).merged()
    return _from_format_2(parts) if given["format"] <= 2 else parts


def _from_format_2(parts: dict[str, Any]) -> dict[str, Any]:
    """It has a host's learning-rate factors and its latest evaluation in a part of their own."""
    if host := parts.get("registered", {}).get("the host"):
        factors, used = host["rates"]["factors"], host["rates"]["used"]
        for rates in parts["rates"].values():
            rates.update(factors=factors, used=None if used is None else [used])
        parts["progress"]["evaluated_step"] = host["evaluated at"]
    return parts


def _unpacked(half: Mapping[str, Any], tensors: Tensors, only: tuple[str, ...]) -> Any:
    def tensor(key: str, placement: Any) -> Any:
        return tensors.place(half["tensors"][key], placement)

    tree = json.loads(half["json"])
    wanted = {name: it for name, it in tree.items() if not only or name in (*only, "world size")}
    return decode(wanted, half["arrays"], tensor)


def _only_counters(step: int, epochs: int, in_epoch: int, tensors: Tensors) -> dict[str, Any]:
    progress, metrics = Progress(), MetricRecorder(tensors)
    progress.step, progress.iter, progress.epoch_start_step = step, step - 1, step - in_epoch
    progress.finished_epochs, progress.epoch = epochs, max(0, epochs - (not in_epoch))
    progress.in_epoch, progress.windows, progress.inner_iter = in_epoch > 0, in_epoch, in_epoch - 1
    metrics.reset(step)
    return {
        "progress": progress.state_dict(),
        "metrics": metrics.state_dict(),
        "hooks": {},
        "skipped": {},
    }
