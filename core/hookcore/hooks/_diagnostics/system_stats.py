from __future__ import annotations

from contextlib import suppress
from time import monotonic, process_time
from typing import Any

from hookcore import BaseTrainer, Every, PeriodicHook
from hookcore.tools import missing_framework


class SystemStatsHook(PeriodicHook):
    """Logs memory, CPU, disk and GPU usage under `system/`. It needs psutil.

    Loggers write rank 0's figures. It never waits for the device.

    Args:
        every: How often to measure. The CPU figures are means since the previous measurement.

    Example:
        ```python
        hook = SystemStatsHook(every=10)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    skips_trials = True

    def __init__(
        self,
        every: int | str | Every = 50,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        self._cpu: _CpuTimes

    def after_init(self, trainer: BaseTrainer) -> None:
        _psutil()

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            self._cpu = _CpuTimes()

    def on_interval(self, trainer: BaseTrainer) -> None:
        psutil = _psutil()
        before, self._cpu, memory = self._cpu, _CpuTimes(), psutil.virtual_memory()
        values = {
            "process_memory_bytes": psutil.Process().memory_info().rss,
            "available_memory_bytes": memory.available,
            "memory_percent": memory.percent,
            **self._cpu.since(before),
            **{f"accelerator_{name}": it for name, it in trainer.accelerator_use().items()},
        }
        with suppress(OSError):  # a disk that fails is for the save to report
            disk = psutil.disk_usage(str(trainer.work_dir or "."))
            values |= {"disk_free_bytes": disk.free, "disk_percent": disk.percent}
        trainer.log({f"system/{name}": it for name, it in values.items()})


class _CpuTimes:
    """Kept here, because `psutil.cpu_percent` counts from any other caller's last call."""

    def __init__(self) -> None:
        times = _psutil().cpu_times()._asdict()
        self.wall, self.own = monotonic(), process_time()
        # Linux counts a guest's time in the user's too.
        self.total = sum(it for name, it in times.items() if not name.startswith("guest"))
        self.idle = times["idle"] + times.get("iowait", 0.0)

    def since(self, before: _CpuTimes) -> dict[str, float]:
        """Without a figure whose clock has not ticked in between."""
        wall, total, found = self.wall - before.wall, self.total - before.total, {}
        if wall > 0:
            found["process_cpu_percent"] = 100 * (self.own - before.own) / wall
        if total > 0:
            found["cpu_percent"] = 100 * min(1.0, max(0.0, 1 - (self.idle - before.idle) / total))
        return found


def _psutil() -> Any:
    try:
        import psutil
    except ModuleNotFoundError as error:
        raise missing_framework("system", error) from error
    return psutil
