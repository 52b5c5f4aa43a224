"""A resume does not hide that the experiment is another."""

import json
from pathlib import Path
from typing import Any

from hookcore import CheckpointError, ConfigError, schedules
from hookcore.conformance._expect import close, equal, raises, warns
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash,
    dot_trainer,
    logged_rows,
    ones,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.conformance.scenarios.hook_contract.resume import Counter
from hookcore.hooks import LogHook, LrHook


@about("checkpoints")
def another_config_is_refused_continued_or_restarted(kit: Kit, folder: Path) -> None:
    def fit(fold: int, limit: int, **options: Any) -> float:
        config = {"data": {"fold": fold, "path": Path("x")}, "sizes": (1, 2)}
        trainer = dot_trainer(kit, LogHook(1), work_dir=folder, config=config)
        trainer.fit(ones(1), max_epochs=limit, **options)
        return w_of(trainer)

    (folder / "train.py").write_text("mine")
    close([fit(1, 1), fit(1, 2)], [-0.1, -0.2])
    with raises(CheckpointError, "data.fold was 1 and is 2", '"latest"', '"restart"'):
        fit(2, 3)
    with warns("data.fold was 1 and is 2"):
        close(fit(2, 3, resume="latest"), -0.3)
    close(fit(2, 4), -0.4)
    close([fit(3, 1, resume="restart"), fit(3, 2, resume="restart")], [-0.1, -0.2])
    runs = [folder / "previous-1", folder / "previous-2", folder]
    equal([len(logged_rows(it)) for it in runs], [4, 1, 2], "the rows of each run")
    configs = [json.loads((it / "run-config.json").read_text()) for it in runs]
    equal([it["data"]["fold"] for it in configs], [2, 3, 3])
    equal((folder / "train.py").read_text(), "mine")
    (first := dot_trainer(kit)).load_weights(runs[0])
    close(w_of(first), -0.4)
    with raises(ConfigError, "plain data", "object"):
        dot_trainer(kit, config={"a": object()}).fit(ones(1), max_epochs=1)


@about("data", "checkpoints")
def a_schedule_keeps_its_place_at_another_batch_size(kit: Kit, folder: Path) -> None:
    def fit(batches: int, epochs: int, limit: int) -> list[float]:
        rates = On(after_train_iter=lambda it: it.lr)
        hooks = (
            LrHook(factor=schedules.linear()),
            rates,
            at_step(limit, lambda it: it.request_stop()),
        )
        dot_trainer(kit, *hooks, work_dir=folder).fit(
            rows(*[1.0] * batches, size=8 // batches), max_epochs=epochs
        )
        return rates.seen

    fit(8, 2, 0)
    with warns("number of batches"):
        close(fit(2, 4, 18), [0.05, 0.0375])
    close(fit(2, 4, 0), [0.025, 0.0125])


@about("update")
def a_rate_that_stays_at_zero_is_named(kit: Kit, folder: Path) -> None:
    with warns("learning rate stays at 0"):
        dot_trainer(kit, LrHook(factor=schedules.linear(2))).fit(ones(4), max_epochs=3)
    dot_trainer(kit, LrHook(factor=schedules.linear())).fit(ones(4), max_epochs=3)


@about("checkpoints")
def an_evaluation_that_fails_loses_no_training(kit: Kit, folder: Path) -> None:
    for stage in ("before_val_epoch", "after_val_iter", "after_val_epoch"):
        counter = Counter()
        counter.after_val_iter = counter.after_train_iter  # type: ignore[method-assign]
        fails = On(100, **{stage: lambda it: it.step == 2 and it.resume_step is None and crash(it)})
        trainer = dot_trainer(kit, counter, fails, work_dir=folder / stage)
        with raises(Crash):
            trainer.fit(ones(2), rows(1, 3), max_epochs=2)
        equal(trainer.checkpoint_steps(), [2], f"the checkpoints after an error in {stage}")
        history = trainer.fit(ones(2), rows(1, 3), max_epochs=2)
        close(history["val/loss"], [-0.4, -0.8])
        equal(counter.count, 8, "the hook's count of batches")
