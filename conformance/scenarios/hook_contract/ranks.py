"""Two processes train, evaluate and resume as one would."""

import time
from pathlib import Path
from typing import Any

from hookcore import (
    ConfigError,
    Hook,
    PerRank,
)
from hookcore.conformance._expect import equal, raises
from hookcore.conformance._fixtures import (
    On,
    dot_trainer,
    ones,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import EvalHook


def _talk(kit: Kit, rank: int) -> Any:
    with raises(ConfigError, "different hooks"):
        dot_trainer(kit, *[Hook()] * rank).fit(ones(2), max_epochs=1)
    trainer = dot_trainer(kit, seed=5)
    trainer.fit(PerRank(ones(1)), max_epochs=1)
    trainer.barrier()
    large = trainer.all_gather({"rank": rank, "padding": "x" * 5000 * rank})
    return [it["rank"] for it in large], trainer.broadcast(f"from {rank}")


@scenario
def hooks_can_talk_and_must_be_the_same(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _talk), [([0, 1], "from 0")] * 2)


def _evaluate_by_the_clock(kit: Kit, rank: int) -> Any:
    dawdle = On(after_train_iter=lambda trainer: time.sleep(0.02 * rank))
    trainer = dot_trainer(kit, EvalHook("0.05 s"), dawdle)
    return trainer.fit(PerRank(ones(12)), ones(2), max_epochs=1).steps["val/loss"]


@scenario
def clock_triggers_agree(kit: Kit, folder: Path) -> None:
    first, second = on_ranks(kit, _evaluate_by_the_clock)
    equal([first, len(first) > 2], [second, True], "the steps evaluated")
