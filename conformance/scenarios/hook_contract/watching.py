"""A run's folder tells how it has ended, and where its time has gone."""

import json
import time
from pathlib import Path
from typing import Any

from hookcore import Hook, NonFiniteError
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash_after,
    dot_trainer,
    logged_rows,
    ones,
    rows,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.conformance.scenarios.hook_contract.looking_in import command
from hookcore.hooks import CheckpointHook

_DELAY = 0.2


def inspected(folder: Path) -> Any:
    code, lines = command("inspect", folder, "--json")
    equal(code, 0, "the exit code")
    return json.loads("".join(lines))[0]


@scenario
def each_attempt_says_how_it_ended(kit: Kit, folder: Path) -> None:
    def fit(*hooks: Hook) -> Any:
        dot_trainer(kit, CheckpointHook(2), *hooks, work_dir=folder).fit(ones(3), max_epochs=2)
        return inspected(folder)

    with raises(Crash):
        fit(crash_after(3))
    failed = inspected(folder)
    equal(
        [failed["status"], failed["error"]["type"], failed["error"]["step"]], ["failed", "Crash", 4]
    )
    close(failed["metrics"]["train/loss"], -0.1, "the mean loss before the error")
    paused = fit(at_step(4, lambda it: it.request_stop("lunch", pause=True)))
    equal([paused["status"], paused["step"], paused["error"]], ["paused", 4, None])
    attempts = [(it["first_step"], it["step"], it["status"]) for it in fit()["attempts"]]
    equal(attempts, [(0, 3, "failed"), (2, 4, "paused"), (4, 6, "finished")])
    equal(len(fit()["attempts"]), 3, "the attempts after a finished run was started again")


@scenario
def an_attempt_that_fails_as_it_starts_is_recorded(kit: Kit, folder: Path) -> None:
    def log_in(_: object) -> None:
        raise Crash("no connection")

    def fit(*hooks: Hook) -> None:
        dot_trainer(kit, CheckpointHook(2), *hooks, work_dir=folder).fit(ones(3), max_epochs=2)

    with raises(Crash):
        fit(On(before_run=log_in))
    fit(at_step(4, lambda it: it.request_stop("lunch", pause=True)))
    paused = inspected(folder)
    with raises(Crash):
        fit(On(after_resume=log_in))
    failed = inspected(folder)
    equal([failed["status"], failed["step"], failed["metrics"]], ["failed", 4, paused["metrics"]])
    expect("no connection" in failed["error"]["message"], f"The error is {failed['error']}.")
    equal(failed["time"]["train"], paused["time"]["train"], "the time spent training")
    fit()
    attempts = [(it["step"], it["status"]) for it in inspected(folder)["attempts"]]
    equal(attempts, [(0, "failed"), (4, "paused"), (4, "failed"), (6, "finished")])
    equal(inspected(folder)["time"]["lost"], 0, "the time lost")


@scenario
def the_steps_before_a_nan_are_logged(kit: Kit, folder: Path) -> None:
    with raises(NonFiniteError):
        dot_trainer(kit, work_dir=folder).fit(rows(1, 1, 1, float("nan"), 1, 1), max_epochs=1)
    [row], run = logged_rows(folder), inspected(folder)
    close([row["step"], row["train/loss"]], [3, -0.1], "the last row")
    equal([run["status"], run["step"], run["error"]["step"]], ["failed", 4, 4])


@scenario
def the_parts_of_the_time_are_those_that_were_planted(kit: Kit, folder: Path) -> None:
    def fit(*hooks: Hook) -> None:
        delays = On(
            after_resume=lambda _: time.sleep(2 * _DELAY),
            before_train_iter=lambda _: time.sleep(_DELAY),
            before_val_epoch=lambda _: time.sleep(3 * _DELAY),
        )
        trainer = dot_trainer(kit, delays, CheckpointHook(3), *hooks, work_dir=folder)
        trainer.fit(ones(6), ones(1), max_epochs=1)

    began = time.perf_counter()
    with raises(Crash):
        fit(crash_after(5))
    fit()
    wall, run = time.perf_counter() - began, inspected(folder)
    spent = run["time"]
    # Sleeping never takes less, and on a busy machine it may take much more.
    for part, delays in {"train": 4, "lost": 2, "evaluation": 3, "start": 2}.items():
        expect(spent[part] >= delays * _DELAY, f"Too little of {spent} is {part}.")
    expect(13 * _DELAY <= sum(spent.values()) <= wall, f"{spent} does not fit into {wall} s.")
    close(run["goodput"], spent["train"] / sum(spent.values()), "the goodput")


def _with_a_slow_rank(kit: Kit, rank: int, folder: Path, slow: int) -> None:
    delay = On(before_train_iter=lambda _: time.sleep(_DELAY * (rank == slow)))
    dot_trainer(kit, delay, work_dir=folder).fit(ones(12), max_epochs=1)


@scenario
def a_slow_rank_is_named(kit: Kit, folder: Path) -> None:
    for slow in (0, 1):
        on_ranks(kit, _with_a_slow_rank, folder / str(slow), slow)
        equal(inspected(folder / str(slow))["slowest_rank"], slow, "the slowest rank")


@scenario
def an_evaluation_knows_its_length(kit: Kit, folder: Path) -> None:
    lengths = On(after_val_iter=lambda it: it.eval_batches)
    dot_trainer(kit, lengths).fit(ones(1), ones(3), max_epochs=1)
    equal(lengths.seen, [3] * 3)
