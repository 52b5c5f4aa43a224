"""On two processes, hooks see the whole run, and what one rank asks for happens on both."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, Hook, NonFiniteError, PerRank
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    On,
    Saves,
    at_step,
    crash,
    dot_trainer,
    kill,
    logged_rows,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import ends_ranks, on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import CheckpointHook, EarlyStopHook, LogHook, MetricHook, ModelEmaHook


def _own(rank: int, count: int) -> PerRank:
    """Gradients of 0 and 2, whose mean over the ranks is 1."""
    return PerRank(rows(*[2.0 * rank] * count))


def _watch(kit: Kit, rank: int, folder: Path) -> Any:
    gradients = On(before_update=lambda it: it.gradients()["w"].item())
    hooks = gradients, ModelEmaHook(0.5), LogHook(1)
    trainer = dot_trainer(kit, *hooks, lr=1.0, work_dir=folder)
    history = trainer.fit(_own(rank, 3), _own(rank, 2), max_epochs=1)
    return [
        *gradients.seen,
        *history["train/loss"],
        *history["val/loss"],
        trainer.metrics.samples(),
    ]


@scenario
def gradients_metrics_and_the_log_cover_both(kit: Kit, folder: Path) -> None:
    """`w` is 0, -1, -2 and -3, and its average ends at -2.125."""
    close(on_ranks(kit, _watch, folder), [[1, 1, 1, -1, -2.125, 6]] * 2)
    equal(
        [(it["step"], it["train/loss"]) for it in logged_rows(folder)], [(1, 0), (2, -1), (3, -2)]
    )


def _total(kit: Kit, rank: int) -> Any:
    def loss_fn(model: Any, x: Any) -> Any:
        return {"loss": model(x).mean(), "x": x}

    metric = MetricHook(np.sum, "x", name="sum", modes=("train", "val"))
    data = PerRank(rows(1 + rank, 10 + rank))
    history = dot_trainer(kit, metric, loss_fn=loss_fn).fit(data, data, max_epochs=1)
    return history["train/sum"] + history["val/sum"]


@scenario
def a_metric_gets_the_samples_of_both(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _total), [[24, 24]] * 2)


def _on_rank_1(step: int, action: Any, stage: str = "after_train_iter") -> Hook:
    return at_step(step, lambda it: it.rank and action(it), stage)


def _ask(kit: Kit, rank: int, folder: Path) -> Any:
    asking = [
        _on_rank_1(1, lambda it: it.request_eval()),
        _on_rank_1(2, lambda it: it.request_checkpoint()),
        _on_rank_1(2, lambda it: it.skip_update(), "before_update"),
        _on_rank_1(4, lambda it: it.request_stop("rank 1 says so")),
    ]
    trainer = dot_trainer(kit, *asking, work_dir=folder)
    evaluated = trainer.fit(_own(rank, 9), _own(rank, 1), max_epochs=1).steps["val/loss"]
    close([trainer.updates, w_of(trainer)], [3, -0.3], "the updates and w")
    return evaluated, trainer.checkpoint_steps(), trainer.stop_reason


@scenario
def one_ranks_requests_act_on_both(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _ask, folder), [([1, 4], [2, 4], "rank 1 says so")] * 2)


def _stop_early(kit: Kit, rank: int) -> Any:
    # Rank 0's own loss improves from 1.0 to 0.8; rank 1's worsens to 1.4.
    data = PerRank([np.array([[1.0, -0.2 + 0.6 * rank]], "f4")])
    moves = On(after_train_epoch=lambda it: it.set_weights({"w": np.array([1.0, it.epoch])}))
    stop = EarlyStopHook("val/loss", "min", patience=1)
    return dot_trainer(kit, stop, moves, w=[0, 0]).fit(data, data, max_epochs=9)["val/loss"]


@scenario
def monitors_follow_the_mean_over_both(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _stop_early), [[1.0, 1.1]] * 2, "the evaluations")


def _diverge(kit: Kit, rank: int) -> None:
    with raises(NonFiniteError, "at step 2"):
        dot_trainer(kit).fit(PerRank(rows(1, np.nan if rank else 1, 1)), max_epochs=1)


@scenario
def one_ranks_nan_is_named_on_both(kit: Kit, folder: Path) -> None:
    on_ranks(kit, _diverge)


class _Sum(Saves, Hook):
    saved, total = ("total",), 0.0

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        self.total += trainer.rank + trainer.step


def _run(kit: Kit, rank: int, folder: Path, trouble: str | None = None) -> Any:
    troubles = {
        None: On(),
        "SIGKILL": _on_rank_1(3, kill),
        "exception": _on_rank_1(5, crash),
    }
    own, ema = _Sum(), ModelEmaHook(0.5)
    hooks = own, ema, CheckpointHook(2, background=False), troubles[trouble]
    trainer = dot_trainer(kit, *hooks, lr=1.0, work_dir=folder)
    trainer.fit(_own(rank, 3), max_epochs=2)
    average = trainer.to_numpy(ema.weights())["w"].item()
    return [trainer.resume_step, own.total, w_of(trainer), average]


@scenario
def a_failure_on_one_ends_both_and_each_ranks_state_resumes(kit: Kit, folder: Path) -> None:
    for trouble in ("SIGKILL", "exception"):
        ends_ranks(kit, None, _run, folder, trouble)
    close(on_ranks(kit, _run, folder), [[4, 21 + 6 * rank, -6, -5 - 0.5**6] for rank in (0, 1)])
