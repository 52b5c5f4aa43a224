"""A resume does not hide that the experiment is another."""

from pathlib import Path
from typing import Any

from hookcore.conformance._expect import equal, warns
from hookcore.conformance._fixtures import (
    dot_trainer,
    ones,
    scores,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import EarlyStopHook


@scenario
def another_monitor_or_mode_starts_afresh(kit: Kit, folder: Path) -> None:
    def fit(monitor: str, mode: str, limit: int) -> Any:
        hook = EarlyStopHook(monitor, mode, patience=2)
        values = scores([0.1] * 9, "val/a"), scores(range(99, 90, -1), "val/b")
        trainer = dot_trainer(kit, hook, *values, work_dir=folder)
        trainer.fit(ones(1), ones(1), max_epochs=limit)
        return trainer.step, hook.best

    equal(fit("val/a", "min", 1), (1, 0.1))
    with warns("monitor 'val/a'.*'val/b'"):
        equal(fit("val/b", "min", 5), (5, 95.0))
    with warns("mode 'min'.*'max'"):
        equal(fit("val/b", "max", 6), (6, 94.0))
