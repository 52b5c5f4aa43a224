"""The framework's profiler over a window, and the timer."""

import gzip
import json
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import Crash, crash_after, dot_trainer, ones, rows
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import ProfilerHook


class _Watched:
    """Notes the step of each call that reaches the framework's profiler."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self.calls: list[tuple[str, int]] = []
        self._trainer, self._make = trainer, trainer.profiler
        trainer.profiler = self._made  # type: ignore[method-assign]

    def _made(self, folder: Any) -> Any:
        self._profiler = self._make(folder)
        return self

    def __getattr__(self, name: str) -> Any:
        self.calls.append((name, self._trainer.step))
        return getattr(self._profiler, name)


def _events(folder: Path) -> list[dict[str, Any]]:
    """The timed events of the one trace in `folder`."""
    [path] = [*folder.rglob("*trace.json"), *folder.rglob("*trace.json.gz")]
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [event for event in json.loads(text)["traceEvents"] if event.get("ph") == "X"]


@scenario
def one_trace_of_the_window_alone(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, ProfilerHook(start=5, iters=3), work_dir=folder)
    watched = _Watched(trainer)
    trainer.fit(ones(1000), max_epochs=1)
    equal(watched.calls, [("start", 4), ("step", 5), ("step", 6), ("stop", 7)], "the calls")
    expect(_events(folder / "profile/step-5"), "the trace is empty")
    equal(sorted(it.name for it in (folder / "profile").iterdir()), ["step-5", "timings-5.json"])


@scenario
def an_exception_closes_the_profiler(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, ProfilerHook(start=5, iters=3), crash_after(5), work_dir=folder)
    watched = _Watched(trainer)
    with raises(Crash):
        trainer.fit(ones(10), max_epochs=1)
    equal(watched.calls, [("start", 4), ("step", 5), ("stop", 5)], "the calls")
    expect(_events(folder / "profile"), "the trace is empty")
    # A profiler that was still running would refuse this one, or leave two traces.
    dot_trainer(kit, ProfilerHook(start=5, iters=3), work_dir=folder).fit(ones(7), max_epochs=1)
    expect(_events(folder / "profile"), "the second trace is empty")


@scenario
def the_timer_alone_writes_no_trace(kit: Kit, folder: Path) -> None:
    timer = ProfilerHook(start=2, iters=2, timer_only=True)
    trainer = dot_trainer(kit, timer, work_dir=folder)
    trainer.fit(rows(1, 1, 1, 1, size=6), max_epochs=1)
    [path] = (folder / "profile").iterdir()
    timings = json.loads(path.read_text())
    equal(timings, timer.timings, "the file")
    equal([timings[it] for it in ("first_step", "last_step", "samples")], [2, 3, 12])
    close(timings["samples_per_second"] * timings["batch_cost"], 6, "samples an iteration")
    expect(0 < timings["reader_cost"] < timings["batch_cost"], f"impossible times: {timings}")
