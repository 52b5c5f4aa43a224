"""The helpers that scepter's hooks import."""

from __future__ import annotations

import datetime
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hookcore import UnsupportedError
from hookcore._data.outputs import host_scalar
from hookcore.compat._ranks import latest
from hookcore.compat.scepter._hook import Registry

DATASETS = Registry()
"""Classes for a hook's DATA. Each has `dataset`, `dataloader` and `batch_size`."""


class LogAgg:
    """Each scalar's mean over a window, and over all updates since `reset`."""

    def __init__(self) -> None:
        self.buffer: dict[str, list[float]] = {}
        self._weights: dict[str, list[float]] = {}
        self._totals: dict[str, tuple[float, float]] = {}

    def update(self, kv: Mapping[str, Any], count: int = 1) -> None:
        for name, value in kv.items():
            if getattr(value, "ndim", None) == 0:
                value = value.item()
            if not hasattr(value, "ndim") and (number := host_scalar(value)) is not None:
                self.buffer.setdefault(name, []).append(number)
                self._weights.setdefault(name, []).append(count)
                total, weight = self._totals.get(name, (0.0, 0.0))
                self._totals[name] = total + number * count, weight + count

    def aggregate(self, log_interval: int = 1) -> dict[str, tuple[float, float]]:
        means = {}
        for name, (total, weight) in self._totals.items():
            values, weights = self.buffer[name][-log_interval:], self._weights[name][-log_interval:]
            recent = sum(it * by for it, by in zip(values, weights, strict=True)) / sum(weights)
            means[name] = recent, total / weight
        return means

    def reset(self) -> None:
        for kept in (self.buffer, self._weights, self._totals):
            kept.clear()


def time_since(since: float, percent: float) -> str:
    """The time taken, the share done, and in brackets the time left."""
    taken = time.time() - since
    spent, left = (datetime.timedelta(seconds=int(it)) for it in (taken, taken / percent - taken))
    return f"{spent} {percent:.2%}({left})"


def gather_data(data: Any) -> Any:
    """On rank 0: all ranks' lists or tensors joined, dicts key by key, and else a list by rank."""
    trainer = latest()
    if trainer is None or trainer.world_size == 1:
        return data
    if isinstance(data, dict):
        return {key: gather_data(data[key]) for key in sorted(data)}
    is_tensor = hasattr(data, "new_tensor")
    everyone = trainer.all_gather(data.tolist() if is_tensor else data)
    if isinstance(everyone[0], list):
        everyone = [it for part in everyone for it in part]
    if not trainer.is_main:
        return None
    return data.new_tensor(everyone) if is_tensor else everyone


def plot_multi_curves(
    x: Any,
    y: Sequence[Mapping[str, Any]],
    show: bool = False,
    title: str | None = None,
    save_path: str | None = None,
    x_label: str | None = None,
    y_label: str | None = None,
) -> bool:
    """Draw each `{"data": ..., "label": ...}` of `y` into a file. It needs the "plots" extra."""
    from matplotlib.figure import Figure

    if show:
        raise UnsupportedError("plot_multi_curves opens no window here. Pass save_path.")
    figure = Figure()
    axes = figure.subplots(subplot_kw={"title": title or "", "xlabel": x_label, "ylabel": y_label})
    for curve in y:
        axes.plot(x, curve["data"], label=curve["label"])
    axes.legend()
    if save_path is not None:
        figure.savefig(save_path)
    return True


class SwiftModel:
    """What a hook asks `isinstance` about where swift is not installed, so no model is one."""


def push_to_hub(*arguments: Any, **options: Any) -> None:
    raise UnsupportedError(
        "hookcore uploads nothing to a hub. Turn PUSH_TO_HUB off, and upload from a hook's "
        "after_checkpoint, or use CheckpointHook(remote=...)."
    )
