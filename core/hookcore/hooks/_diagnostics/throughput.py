from __future__ import annotations

import logging
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from hookcore import BaseTrainer, Every, PeriodicHook, UnsupportedError
from hookcore.checks import real_number
from hookcore.tools import leaves

_log = logging.getLogger("hookcore")

# From the makers' data sheets: dense bfloat16, or float16 before Ampere. The first match counts.
_PEAK_TERAFLOPS = {
    r"NVIDIA B200": 2250,
    r"NVIDIA H[12]00 NVL": 835,
    r"NVIDIA H100 PCIe": 756,
    r"NVIDIA (H100 80GB HBM3|H200)": 989,
    r"NVIDIA A100[- ](SXM4|PCIE|80GB PCIe)[-\w]*": 312,
    r"NVIDIA L40S": 362,
    r"NVIDIA L4": 121,
    r"Tesla V100-SXM2-\w+": 125,
    r"Tesla T4": 65,
    r"TPU v4": 275,
    r"TPU (v5 lite|v5e)": 197,
    r"TPU v5p?": 459,
    r"TPU (v6 lite|v6e)": 918,
}
_MOST_COUNTS = 64

Shapes = tuple[tuple[int, ...], ...]


class ThroughputHook(PeriodicHook):
    """Logs the FLOPs per step and the model FLOPs utilization (MFU). They are named
    `throughput/flops_per_step` and `throughput/mfu`.

    It counts the matrix products, convolutions and attention of the forward and backward passes,
    over all ranks. What activation checkpointing recomputes is not counted.

    Args:
        flops: The FLOPs of one step over all ranks, or a function that returns the FLOPs of one
            batch. By default the loss function is called once more, and its operations are counted.
        peak_flops: The peak FLOPs per second of one device. It is known for common accelerators.
        every: How often to log. The figures are means since they were last logged.

    Example:
        ```python
        hook = ThroughputHook(peak_flops=312e12, every=10)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    skips_trials = True

    def __init__(
        self,
        flops: float | Callable[[Any], float] | None = None,
        peak_flops: float | None = None,
        every: int | str | Every = 50,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        if not (flops is None or callable(flops)):
            real_number(f"{self.name}'s flops", flops, minimum=1)
        if peak_flops is not None:
            real_number(f"{self.name}'s peak_flops", peak_flops, minimum=1)
        self.flops, self.peak_flops = flops, peak_flops

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task != "fit":
            return
        self._counted: dict[Shapes, float] = {}
        self._trainable: list[bool] = []
        self._start_afresh()
        if self.flops is None:
            self._count(trainer, None)
        devices = [it for own in trainer.all_gather(trainer.device_names()) for it in own]
        peaks = [self.peak_flops or _peak_of(it) for it in devices]
        self._peak = sum(peaks) if all(peaks) else None
        if self._peak is None and trainer.is_main:
            message = "%s logs no MFU: the peak of the device %r is not known. Give its FLOPs a "
            _log.warning(message + "second, as in peak_flops=312e12.", self.name, devices[0])

    def _start_afresh(self) -> None:
        self._seen: Counter[Shapes] = Counter()
        self._given, self._steps = 0.0, 0
        self._mark: tuple[int, float] | None = None

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._start_afresh()

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self._steps += 1
        if callable(self.flops):
            self._given += sum(map(self.flops, trainer.batches))
        elif self.flops is None:
            self._seen.update(map(_shapes_of, trainer.batches))
            self._latest = list(trainer.batches)
        is_first = self._mark is None
        super().after_train_iter(trainer)
        if is_first and self._mark is None:  # the first step also compiles, so it is not timed
            self._count_new_shapes(trainer)
            self._mark = _mark(trainer)

    def on_interval(self, trainer: BaseTrainer) -> None:
        if not self._steps:
            return
        before, (step, seconds) = self._mark, _mark(trainer)
        self._count_new_shapes(trainer)
        per_step = self._total(trainer) / self._steps
        values = {"throughput/flops_per_step": per_step}
        if before is not None and self._peak is not None and step > before[0]:
            values["throughput/mfu"] = (
                per_step * (step - before[0]) / (seconds - before[1]) / self._peak
            )
        trainer.log(values)
        self._start_afresh()
        self._mark = _mark(trainer)

    def _total(self, trainer: BaseTrainer) -> float:
        if not (self.flops is None or callable(self.flops)):
            return self.flops * self._steps
        own = self._given + sum(self._estimate(it) * count for it, count in self._seen.items())
        return sum(trainer.all_gather(own, by_data_rank=True))

    def _count_new_shapes(self, trainer: BaseTrainer) -> None:
        """Of the latest batch. All ranks count together, since a layer may talk to the others."""
        if self.flops is None:
            trainable = [it.trainable for it in trainer.parameters().values()]
            if trainable != self._trainable:  # a frozen layer costs less
                self._trainable, self._counted = trainable, {}
            shapes = _shapes_of(batch := self._latest[-1])
            is_new = shapes not in self._counted and len(self._counted) < _MOST_COUNTS
            if any(trainer.all_gather(is_new)):
                self._counted[shapes] = self._count(trainer, batch)

    def _count(self, trainer: BaseTrainer, batch: Any) -> float:
        try:
            return trainer.count_flops(batch)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error} Give them, as in {self.name}(flops=...).") from None

    def _estimate(self, shapes: Shapes) -> float:
        """Shapes that have not been counted take the nearest that have, in proportion to size."""
        if shapes in self._counted:
            return self._counted[shapes]
        nearest = min(self._counted, key=lambda it: abs(_size(it) - _size(shapes)))
        return self._counted[nearest] * _size(shapes) / _size(nearest)


def _shapes_of(batch: Any) -> Shapes:
    arrays = (it.values() if getattr(it, "is_nested", False) else it for it in leaves(batch))
    return tuple(tuple(it.shape) for it in arrays if hasattr(it, "shape"))


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes)) or 1


def _mark(trainer: BaseTrainer) -> tuple[int, float]:
    trainer.metrics.read()  # so that the device has done these steps
    return trainer.step, trainer.clock.now() - trainer.clock.paused_seconds


def _peak_of(device: str) -> float:
    known = (it for pattern, it in _PEAK_TERAFLOPS.items() if re.fullmatch(pattern, device))
    return next(known, 0) * 1e12
