"""Learning rates, and the hooks that follow a metric."""

from pathlib import Path
from typing import Any

from hookcore import ConfigError, schedules
from hookcore.conformance._expect import raises
from hookcore.conformance._fixtures import dot_trainer
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.schedules import check_rates
from hookcore.hooks import LrHook
from hookcore.schedules import Warmup


@about("schedule")
def a_native_scheduler_by_epoch(kit: Kit, folder: Path) -> None:
    check_rates(kit, [0.4, 0.4, 0.2, 0.2], batches=2, epochs=2, native=True, by="epoch")


@about("schedule")
def warm_ups_overlap_the_schedule(kit: Kit, folder: Path) -> None:
    # The schedule alone is 0.4, 0.2, 0.1, 0.05.
    for warmup, start in (
        (2, [0.2, 0.2]),
        (Warmup(2, "factor", factor=0.1), [0.04, 0.2 * 0.55]),
        (Warmup(2, "fix", init_lr=0.02), [0.02, 0.21]),
        (Warmup(2, "auto", factor=0.1), [0.04, 0.07]),
    ):
        for schedule in ({"native": True}, {"factor": schedules.step(1, 0.5)}):
            check_rates(kit, [*start, 0.1, 0.05], batches=4, warmup=warmup, **schedule)


@about("schedule")
def warm_ups_in_another_unit(kit: Kit, folder: Path) -> None:
    options: dict[str, Any] = {"batches": 2, "epochs": 3, "native": True, "by": "epoch"}
    by_iter = [0.0, 0.025, 0.05, 0.075, 0.1, 0.1]
    check_rates(kit, by_iter, warmup=Warmup(4, "auto"), **options)
    by_epoch = [0.1, 0.1, 0.25, 0.25, 0.1, 0.1]
    check_rates(kit, by_epoch, warmup=Warmup(2, "fix", init_lr=0.1, by="epoch"), **options)


@about("update")
def two_owners_of_the_rate_are_refused(kit: Kit, folder: Path) -> None:
    with raises(ConfigError, "both control the learning rate"):
        dot_trainer(kit, LrHook(factor=schedules.cosine(5)), LrHook(warmup=3, name="other"))
    with raises(ConfigError, "two owners"):
        check_rates(kit, [], batches=1, native=True, factor=schedules.cosine(5))
