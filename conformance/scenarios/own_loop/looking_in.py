"""Finding where two runs part, and asking a live run from outside."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore.conformance._expect import equal, expect, raises
from hookcore.conformance._fixtures import (
    Crash,
    at_step,
    crash_after,
    dot_trainer,
    mlp_trainer,
    ones,
    rows,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.looking_in import command, edit, fit
from hookcore.hooks import CheckpointHook, FingerprintHook, LogHook, RollbackHook


@about("update")
def diff_finds_another_rate_of_a_second_optimizer(kit: Kit, folder: Path) -> None:
    def loss(model: Any, x: Any) -> Any:
        return (model.a(x) * model.b(x)).mean()

    for name, rate in (("a", 0.25), ("b", 0.5)):
        model = kit.group(a=kit.dot([1.0]), b=kit.dot([2.0]))
        options: dict[str, Any] = {"hooks": [FingerprintHook()], "work_dir": folder / name}
        first, second = kit.optimizer(model.a, "sgd", 0.25), kit.optimizer(model.b, "sgd", rate)
        trainer = kit.trainer(model, first, loss, trains="a", seed=0, **options)
        trainer.add_optimizer("second", second, loss, trains="b")
        trainer.fit(ones(2), max_epochs=1)
    code, lines = command("diff", folder / "a", folder / "b")
    equal((code, lines[0]), (1, "step 1: lr"))


@about("checkpoints")
def fingerprints_survive_a_resume_and_a_rollback(kit: Kit, folder: Path) -> None:
    fit(kit, folder / "a", FingerprintHook())
    with raises(Crash):
        fit(kit, folder / "b", FingerprintHook(), CheckpointHook(3), crash_after(5))
    fit(kit, folder / "b", FingerprintHook())
    equal(*((folder / it / "fingerprints.jsonl").read_text() for it in "ab"))
    for name, data in (("c", rows(1, 2, 3, 4)), ("d", rows(1, 2, 3, np.nan, 4))):
        hooks = FingerprintHook(), RollbackHook(), CheckpointHook(2)
        dot_trainer(kit, *hooks, work_dir=folder / name, seed=0).fit(data, max_epochs=1)
    code, [line] = command("diff", folder / "c", folder / "d")
    equal((code, line), (0, "The runs agree in all fingerprints, up to step 4."))


@about("checkpoints")
def runs_without_fingerprints_are_compared_by_logs_and_checkpoints(kit: Kit, folder: Path) -> None:
    fit(kit, folder / "a", LogHook(1))
    fit(kit, folder / "same", LogHook(3))
    fit(kit, folder / "data", LogHook(1), odd_batch=5)
    fit(kit, folder / "edited", LogHook(1), at_step(8, edit))
    found = [command("diff", folder / "a", folder / it) for it in ("same", "data", "edited")]
    equal(
        [(code, lines[0][:15]) for code, lines in found],
        [(0, "The runs agree "), (1, "step 6: loss"), (1, "step 8: weights")],
    )
    expect(list(mlp_trainer(kit).parameters())[-1] in found[2][1][1], "the tensor's name")
