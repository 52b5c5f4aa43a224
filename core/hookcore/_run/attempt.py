"""Writing down how one call of `fit` goes, and how it ends."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hookcore._contracts.errors import HookcoreError, NonFiniteError, Preempted, is_pruning
from hookcore._contracts.secrets import without_these
from hookcore._folder.attempts import ATTEMPTS, ERRORS, attempts_in
from hookcore._io.files import place_aside
from hookcore._state.run_state import RunState
from hookcore._state.time_spent import REPEATED

_LONGEST_MESSAGE, _MOST_METRICS = 2000, 32


class Attempt:
    """Rank 0 adds a line to `attempts.jsonl`, and rewrites it every second. A line that still says
    "running" when no run is alive was killed. A full disk loses the record, and never the run."""

    def __init__(self, state: RunState, folder: Path | None) -> None:
        self._state, self._folder = state, folder
        self._is_main = state.engine.ranks.rank == 0
        self._offset = self._length = 0
        self._follows_the_end = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Surrounds all that may come before `begin`, on all ranks. If hookcore itself refuses to
        start, the folder stays as it is."""
        self._id, self._has_begun = self._state.engine.ranks.broadcast(os.urandom(4).hex()), False
        try:
            yield
        except Exception as error:
            is_failure = not (isinstance(error, HookcoreError) or is_pruning(error))
            if is_failure and not self._has_begun and self._folder is not None:
                with suppress(OSError):
                    self._fail_to_start(self._folder, error)
            raise

    def _fail_to_start(self, folder: Path, error: Exception) -> None:
        """The run stays where the last attempt has left it, and a finished one stays finished."""
        last = next(reversed(attempts_in(folder)), None)
        if last is not None and last.status == "finished":
            return
        step = last.step if last else self._state.progress.step
        self._note_error(error, step, replays=False)
        if self._is_main:
            self._take_the_file(folder)
            self._began, self._first_step = time.time(), step
            self._state.progress.spent.book(last.time if last else {})
            kept = ("step", "epoch", "total_steps", "metrics") if last else ()
            self.write("failed", **{it: getattr(last, it) for it in kept})

    def begin(self) -> None:
        """All ranks call it, once the run has been restored."""
        progress, spent = self._state.progress, self._state.progress.spent
        self._began, self._first_step, self._has_begun = time.time(), progress.step, True
        self._state.pace.reset()
        last = None
        if self._folder is not None and self._is_main:
            with suppress(OSError):
                last = self._take_the_file(self._folder)
        spent.begin_training(last.time if last else {})
        if last is not None:
            kept = spent.at_checkpoint if progress.step else dict.fromkeys(REPEATED, 0.0)
            spent.go_back(kept, loses_steps=last.step > progress.step)
        self.write()

    def _take_the_file(self, folder: Path) -> Any:
        last = next(reversed(attempts_in(folder)), None)
        self._follows_the_end = last is not None and last.status == "finished"
        if self._follows_the_end and self._state.progress.resume_step is None:  # another run
            for name in (it for it in (ATTEMPTS, ERRORS) if (folder / it).exists()):
                (folder / name).rename(place_aside(folder, name, None))
            last, self._follows_the_end = None, False
        with (folder / ATTEMPTS).open("a+b") as file:
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                file.write(b"\n" * (file.read(1) != b"\n"))  # a power cut may have torn a line
            self._offset = file.tell()
        return last

    def write(self, status: str = "running", reason: str | None = None, **known: Any) -> None:
        """Also from another thread. `known` stands in for what the state says."""
        if self._folder is None or not self._is_main:
            return
        progress, slowest = self._state.progress, self._state.pace.slowest
        totals = progress.spent.totals()
        record = {
            "step": progress.step,
            "attempt": self._id,
            "status": status,
            "reason": reason and without_these(reason, self._state.secrets),
            "first_step": self._first_step,
            "epoch": progress.epoch,
            "total_steps": progress.total_iters(),
            "began": self._began,
            "ended": time.time(),
            "time": {part: round(it, 6) for part, it in totals.items()},
            "slowest_rank": slowest and {"rank": slowest[0], "seconds": round(slowest[1], 6)},
            "metrics": self._metrics(),
            **known,
        }
        line = json.dumps(record).ljust(self._length)
        self._length = len(line)
        with suppress(OSError), (self._folder / ATTEMPTS).open("r+b", buffering=0) as file:
            file.seek(self._offset)
            file.write(line.encode() + b"\n")

    def _metrics(self) -> dict[str, float | None]:
        known = self._state.metrics.already_read().items()
        shown = [it for it in known if it[0].startswith(("train/", "val/"))][:_MOST_METRICS]
        return {name: it if math.isfinite(it) else None for name, it in shown}

    def end(self, error: BaseException | None, *, is_from_outside: bool, replays: bool) -> None:
        """`is_from_outside` says that the stop, if there is one, only ends this call."""
        requests, step = self._state.requests, self._state.progress.step
        self._state.progress.spent.end_training()
        if isinstance(error, KeyboardInterrupt):
            return self.write("paused", "Ctrl-C")
        # Lightning answers SIGTERM with an exit that has no code.
        if isinstance(error, Preempted) or (isinstance(error, SystemExit) and not error.code):
            return self.write("paused", "a signal or an exit")
        if error is not None and not is_pruning(error):
            self._note_error(error, self._step_of(error), replays=replays)
            return self.write("failed")
        if self._follows_the_end and step == self._first_step and self._folder is not None:
            with suppress(OSError):  # a finished run that is started again has made no attempt
                os.truncate(self._folder / ATTEMPTS, self._offset)
        elif error is not None:
            self.write("finished", str(error) or "the trial was pruned")
        else:
            self.write("paused" if is_from_outside else "finished", requests.stop_reason)

    def _step_of(self, error: BaseException) -> int:
        if isinstance(error, NonFiniteError) and error.step is not None:
            return error.step
        progress = self._state.progress
        return progress.step + (progress.in_epoch and progress.iter == progress.step)

    def _note_error(self, error: BaseException, step: int, *, replays: bool) -> None:
        """On any rank: the first error is the cause, and those of the others follow from it."""
        text = "\n".join([str(error), *map(str, getattr(error, "__notes__", ()))])
        record = {
            "step": step,
            "attempt": self._id,
            "rank": self._state.engine.ranks.rank,
            "type": type(error).__name__,
            "message": without_these(text, self._state.secrets)[:_LONGEST_MESSAGE],
            "replay": f"trainer.replay(train_data, {step})" if replays and step else None,
        }
        if self._folder is not None:
            with suppress(OSError), (self._folder / ERRORS).open("ab", buffering=0) as file:
                file.write(json.dumps(record).encode() + b"\n")
