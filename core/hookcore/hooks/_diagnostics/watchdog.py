from __future__ import annotations

import faulthandler
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, TextIO

from hookcore import BaseTrainer, ConfigError, Every, Hook, Priority

_WATCHED = [
    *(
        f"{when}_{mode}_{unit}"
        for when in ("before", "after")
        for mode in ("train", "val", "predict")
        for unit in ("epoch", "iter")
    ),
    *("after_resume", "after_checkpoint", "after_run", "on_error"),
]


class WatchdogHook(Hook):
    """Detects a hung run, and reports where it is stuck, with every thread's stack trace. A run
    counts as hung when no stage has run for a while.

    The report goes to stderr and to `watchdog-rank-N.txt` in the `work_dir`.

    Args:
        after: How long to wait, in seconds or as a duration such as "10 min". Allow for
            compilation, a resume and the longest save.
        abort: After the report, end the process with exit code 1, so that the launcher restarts it.

    Example:
        ```python
        hook = WatchdogHook(after="10 min", abort=True)
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.HIGHEST

    def __init__(
        self,
        after: float | str = "10 min",
        abort: bool = False,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(priority=priority, name=name)
        interval = Every(after, "seconds")
        if interval.unit != "second":
            raise ConfigError(
                f'{self.name}\'s after must be a time, such as "10 min", not {after!r}.'
            )
        self.seconds, self.abort = interval.n, bool(abort)
        self._watch: _Watch | None = None
        for stage in _WATCHED:
            if getattr(type(self), stage) is getattr(Hook, stage):
                setattr(self, stage, partial(self._note, stage))

    def _note(self, stage: str, trainer: BaseTrainer, *_: Any) -> None:
        if self._watch is not None:
            self._watch.last = monotonic(), stage

    def before_run(self, trainer: BaseTrainer) -> None:
        self._watch = _Watch(trainer, self.seconds, self.abort)
        self._watch.start()

    def teardown(self, trainer: BaseTrainer) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            watch.is_over.set()
            watch.join()


class _Watch(threading.Thread):
    def __init__(self, trainer: BaseTrainer, seconds: float, abort: bool) -> None:
        super().__init__(name="hookcore-watchdog", daemon=True)
        self._trainer, self._seconds, self._abort = trainer, seconds, abort
        self.last = monotonic(), "before_run"
        self.is_over = threading.Event()

    def run(self) -> None:
        reported, pause = None, min(self._seconds / 4, 1.0)
        try:
            while True:
                # For a hang that holds the interpreter's lock, and so stops this thread too.
                faulthandler.dump_traceback_later(self._seconds + 5, file=2, exit=self._abort)
                if self.is_over.wait(pause):
                    return
                if (last := self.last) != reported and monotonic() - last[0] > self._seconds:
                    reported = last
                    self._report(*last)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _report(self, since: float, stage: str) -> None:
        trainer = self._trainer
        heading = (
            f"hookcore: no stage has run for {monotonic() - since:.3g} s on rank {trainer.rank}. "
            f"The last was {stage}, at step {trainer.step} in epoch {trainer.epoch + 1}."
            f"{' Ending the process.' * self._abort}\n"
        )
        with suppress(OSError, ValueError):
            _write(sys.__stderr__, heading)
        if self._abort:  # the disk may be what hangs
            threading.Timer(5, os._exit, [1]).start()
        if trainer.work_dir is not None:
            path = trainer.work_dir / f"watchdog-rank-{trainer.rank}.txt"
            with suppress(OSError), path.open("a") as file:
                _write(file, heading)
        if self._abort:
            os._exit(1)


def _write(file: TextIO | None, heading: str) -> None:
    if file is not None:
        print(heading, end="", file=file, flush=True)
        faulthandler.dump_traceback(file, all_threads=True)
