"""The names that hooks have for what a Lightning module logs and returns, and for its loaders."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

_OF_TRAINING = ("train", "training")
_OF_VALIDATION = ("val", "valid", "validation", "eval", "test")


def renamed(values: Mapping[str, Any], *, training: bool = False, testing: bool = False) -> Any:
    """`val_loss` and `val/loss` are the loss of an evaluation, and so is `loss` by itself.

    A name keeps a prefix of the other mode, and one without which it would be taken for another.
    """
    prefixes = _OF_TRAINING if training else ("test",) * testing + _OF_VALIDATION
    return {ours: values[theirs] for ours, theirs in _names(tuple(values), prefixes).items()}


@lru_cache(256)
def _names(names: tuple[str, ...], prefixes: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for start in (prefix + mark for prefix in prefixes for mark in "_/"):
        for name in map(str, names):
            if name.startswith(start) and name != start:
                found.setdefault(name.removeprefix(start), name)
    taken = set(found.values())
    return {**{it: it for it in names if it not in taken}, **found}


def as_outputs(logged: Mapping[str, Any], **mode: bool) -> dict[str, Any]:
    """Among a step's outputs, "weight" would be taken for the batch's weight in all means."""
    outputs: dict[str, Any] = renamed(logged, **mode)
    if "weight" in outputs:
        outputs["logged_weight"] = outputs.pop("weight")
    return outputs


def outputs_of(result: Any, logged: Mapping[str, Any], *, testing: bool = False) -> dict[str, Any]:
    """What an evaluation step has returned and logged, as from a `loss_fn`."""
    logged = as_outputs(logged, testing=testing)
    if isinstance(result, Mapping):
        return {**logged, **renamed(result, testing=testing)}
    if isinstance(result, torch.Tensor) and not result.ndim and "loss" not in logged:
        return {**logged, "loss": result}
    return dict(logged) if result is None else {**logged, "outputs": result}


def named_sets(data: Any, first: str) -> dict[str, Any]:
    """Several loaders have the names of their dict, or else `val`, `val_1` and so on."""
    data = getattr(data, "iterables", data)  # a CombinedLoader
    if isinstance(data, Mapping):
        return {str(name): it for name, it in data.items()}
    is_several = type(data) in (list, tuple) and all(
        hasattr(it, "__iter__") and not isinstance(it, torch.Tensor | Mapping) for it in data
    )
    loaders = data if is_several and not _holds_tensors(data) else [data]
    return {f"{first}_{at}" if at else first: it for at, it in enumerate(loaders)}


def _holds_tensors(batches: Any) -> bool:
    return any(type(it) in (list, tuple) and it and torch.is_tensor(it[0]) for it in batches)
