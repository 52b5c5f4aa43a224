"""Trained steps are saved whatever ends the run, and nothing that was written is erased."""

import time
from pathlib import Path

from hookcore import BaseTrainer
from hookcore.conformance._expect import expect
from hookcore.conformance._fixtures import (
    at_step,
    dot_trainer,
    ones,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import (
    WatchdogHook,
)


@scenario
def the_watchdog_says_where_the_run_hangs(kit: Kit, folder: Path) -> None:
    def wait_for_the_report(trainer: BaseTrainer) -> None:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and "wait_for_the_report" not in report():
            time.sleep(0.02)

    def report() -> str:
        return "".join(it.read_text() for it in folder.glob("watchdog-rank-0.txt"))

    hooks = WatchdogHook("0.2 s"), at_step(2, wait_for_the_report)
    dot_trainer(kit, *hooks, work_dir=folder).fit(ones(3), max_epochs=1)
    expect("The last was after_train_iter, at step 2" in report(), report())
    expect("wait_for_the_report" in report(), "the stack is missing")
