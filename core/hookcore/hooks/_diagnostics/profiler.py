from __future__ import annotations

import json
import logging
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from hookcore import BaseTrainer, ConfigError, Hook, Priority
from hookcore.checks import nowhere_to_write, warn, whole_number
from hookcore.engine import Profiler
from hookcore.tools import place_aside

_log = logging.getLogger("hookcore")


class _Mark(NamedTuple):
    step: int
    samples: int
    seconds: float
    reader_seconds: float


class ProfilerHook(Hook):
    """Profiles a few iterations with the framework's own profiler, and times them.

    The trace is written to `profile/step-{start}/`. The times go to the log and to the attribute
    `timings`.

    Args:
        start: The first step to profile, counted from 1. Leave room for warm-up and compilation.
        iters: How many consecutive iterations to profile.
        timer_only: Only measure the data-loading time (reader cost), the time per batch (batch
            cost) and the samples per second, without a trace.
        repeat: How many times to profile; None repeats until the run ends.
        gap: How many iterations to leave between two repeats.
        all_ranks: Have every rank write a trace, and not only rank 0.
        folder: Where to write, relative to the trainer's work_dir.

    Example:
        ```python
        hook = ProfilerHook(start=5, iters=3)  # writes runs/a/profile/step-5/
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.LOWEST  # so that a window's last iteration includes the other hooks
    skips_trials = True

    def __init__(
        self,
        start: int = 5,
        iters: int = 3,
        *,
        timer_only: bool = False,
        repeat: int | None = 1,
        gap: int = 0,
        all_ranks: bool = False,
        folder: str | PathLike[str] = "profile",
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        self.start = whole_number(f"{self.name}'s start", start)
        self.iters = whole_number(f"{self.name}'s iters", iters)
        self.repeat = None if repeat is None else whole_number(f"{self.name}'s repeat", repeat)
        self.gap = whole_number(f"{self.name}'s gap", gap, minimum=0)
        if not isinstance(folder, str | PathLike):
            raise ConfigError(f"{self.name}'s folder must be a path, not {folder!r}.")
        self.timer_only, self.all_ranks, self.folder = timer_only, all_ranks, Path(folder)
        self.owns = None if timer_only else "the framework's profiler"
        self.timings: dict[str, float] = {}
        """The latest window's times on this rank."""
        self._profiler: Profiler | None = None
        self._opened: _Mark | None = None
        self._reader_seconds = 0.0

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task == "fit":
            if trainer.work_dir is None and not self.timer_only:
                raise nowhere_to_write(self.name)
            self.timings, self._reader_seconds = {}, trainer.clock.data_seconds

    def after_resume(self, trainer: BaseTrainer) -> None:
        self._abandon()  # after a rollback
        self._reader_seconds = trainer.clock.data_seconds

    def before_train_iter(self, trainer: BaseTrainer) -> None:
        if self._opened is None and self._place(trainer.step + 1) is not None:
            self._open(trainer)

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self._reader_seconds = trainer.clock.data_seconds
        if self._opened is not None and self._place(trainer.step) == self.iters - 1:
            self._close(trainer, self._opened)
        elif self._profiler is not None:
            self._profiler.step()

    def after_run(self, trainer: BaseTrainer) -> None:
        if self._opened is not None:
            self._close(trainer, self._opened)
        elif trainer.task == "fit" and trainer.step < self.start and trainer.is_main:
            warn(
                f"{self.name} measured nothing: it starts at step {self.start}, and the run "
                f"ended at step {trainer.step}."
            )

    def teardown(self, trainer: BaseTrainer) -> None:
        self._abandon()

    def _place(self, step: int) -> int | None:
        """Where in its window `step` is, from 0; None if it is in none."""
        window, place = divmod(step - self.start, self.iters + self.gap)
        is_inside = window >= 0 and (self.repeat is None or window < self.repeat)
        return place if is_inside and place < self.iters else None

    def _open(self, trainer: BaseTrainer) -> None:
        samples = trainer.metrics.samples()
        trainer.synchronize()
        writes = trainer.is_main or self.all_ranks
        if writes and trainer.work_dir is not None and not self.timer_only:
            suffix = f"-rank-{trainer.rank}" if trainer.rank else ""
            folder = trainer.work_dir / self.folder / f"step-{trainer.step + 1}{suffix}"
            if folder.exists():  # from before a resume, or of an earlier run
                name = f"{self.folder.name}-{folder.name}"
                folder.rename(place_aside(trainer.work_dir, name, trainer.resume_step))
            folder.mkdir(parents=True, exist_ok=True)
            profiler = trainer.profiler(folder)
            profiler.start()
            self._profiler = profiler
        # The first batch has been read already, and belongs to the window.
        waited = trainer.clock.data_seconds - self._reader_seconds
        self._opened = _Mark(trainer.step, samples, _now(trainer) - waited, self._reader_seconds)

    def _close(self, trainer: BaseTrainer, opened: _Mark) -> None:
        trainer.synchronize()
        seconds, steps = _now(trainer) - opened.seconds, trainer.step - opened.step
        self._abandon()
        if not steps:
            return
        samples = trainer.metrics.samples() - opened.samples
        self.timings = timings = {
            "first_step": opened.step + 1,
            "last_step": trainer.step,
            "samples": samples,
            "reader_cost": (self._reader_seconds - opened.reader_seconds) / steps,
            "batch_cost": seconds / steps,
            "samples_per_second": samples / seconds,
        }
        if not trainer.is_main:
            return
        _log.info(
            "Steps %(first_step)d to %(last_step)d: reader cost %(reader_cost).3g s, "
            "batch cost %(batch_cost).3g s, %(samples_per_second).1f samples a second",
            timings,
        )
        if trainer.work_dir is not None:
            path = trainer.work_dir / self.folder / f"timings-{opened.step + 1}.json"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(timings, indent=1) + "\n")

    def _abandon(self) -> None:
        """End the window. The profiler writes what it has."""
        profiler, self._profiler, self._opened = self._profiler, None, None
        if profiler is not None:
            profiler.stop()


def _now(trainer: BaseTrainer) -> float:
    return trainer.clock.now() - trainer.clock.paused_seconds
