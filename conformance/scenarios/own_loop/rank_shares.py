"""Ranks start alike, stay alike, and train on every sample."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, HookcoreError, PerRank
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    Stream,
    crash_after,
    dot_trainer,
    ones,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook, CheckpointHook

_SHARES = (1, 2, 4, 8, 16), (32, 64)


def _by_hand(accumulate: int, epochs: int) -> list[float]:
    """The steps, `w` and the first epoch's mean loss. A batch's gradient is its value."""
    w, steps, losses = 0.0, 0, []
    for start in [*range(0, 5, accumulate)] * epochs:
        window = [it for own in _SHARES for it in own[start : start + accumulate]]
        losses += [w * it for it in window]
        w, steps = w - 0.1 * sum(window) / len(window), steps + 1
    return [steps, w, sum(losses[:7]) / 7]


def _uneven(kit: Kit, rank: int) -> Any:
    results = []
    for kind in (list, Stream):
        for accumulate in (1, 3):
            trainer = dot_trainer(kit, BackwardHook(accumulate))
            history = trainer.fit(PerRank(kind(rows(*_SHARES[rank]))), max_epochs=2)
            results.append([trainer.step, w_of(trainer), history["train/loss"][0]])
    return results


@about("update")
def a_rank_with_less_data_goes_on_without_weight(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _uneven), [[_by_hand(1, 2), _by_hand(3, 2)] * 2] * 2)


def _uneven_and_broken(kit: Kit, rank: int, folder: Path) -> Any:
    results = []
    for kind in (list, Stream):
        for step in (2, 3, 5):
            data, work_dir = PerRank(kind(rows(*_SHARES[rank]))), folder / f"{kind.__name__}{step}"
            with raises(Crash):
                hooks = CheckpointHook(1), crash_after(step + 1)
                dot_trainer(kit, *hooks, work_dir=work_dir).fit(data, max_epochs=2)
            trainer = dot_trainer(kit, CheckpointHook(1), On(), work_dir=work_dir)
            history = trainer.fit(data, max_epochs=2)
            results.append([trainer.step, w_of(trainer), history["train/loss"][0]])
    return results


@about("update")
def uneven_shares_resume(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _uneven_and_broken, folder), [[_by_hand(1, 2)] * 6] * 2)


def _one_share_changes(kit: Kit, rank: int) -> float:
    trainer = dot_trainer(kit)
    trainer.fit(PerRank(rows(1, 1)), max_epochs=1)
    trainer.fit(PerRank(rows(1, 1, size=1 + 2 * rank)), max_epochs=2)
    return w_of(trainer)


@about("update")
def a_second_fit_may_change_one_ranks_share(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _one_share_changes), [-0.4, -0.4])


def _draws(kit: Kit, rank: int) -> list[int]:
    in_fit = On(after_train_iter=lambda it: it.all_gather(np.random.random()))
    trainer = dot_trainer(kit, in_fit, seed=5)
    before = trainer.all_gather(np.random.random())
    trainer.fit(PerRank(ones(1)), max_epochs=1)
    return [len(set(before)), len(set(in_fit.seen[0]))]


@about("update")
def ranks_draw_alike_until_fit(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _draws), [[1, 2]] * 2, "the different draws before and in fit")


def _add_the_rank(trainer: BaseTrainer) -> None:
    trainer.set_weights({"w": np.array([w_of(trainer) + trainer.rank], "f4")})


def _drift(kit: Kit, rank: int) -> list[float]:
    trainer = dot_trainer(kit, w=[5.0 + rank], loss_fn=None, step_fn=_add_the_rank)
    first = w_of(trainer)
    with raises(HookcoreError, "weights differ", "local_sgd"):
        trainer.fit(PerRank(ones(50)), max_epochs=2)
    return [first, trainer.step]


@about("update")
def ranks_that_drift_apart_end_the_run_at_once(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _drift), [[5.0, 1]] * 2, "the first weight and the last step")


def _local(kit: Kit, rank: int, folder: Path) -> float:
    for limit in (3, 7):
        trainer = dot_trainer(
            kit, loss_fn=None, step_fn=_add_the_rank, local_sgd=True, work_dir=folder
        )
        trainer.fit(PerRank(ones(4)), max_iters=limit)
    return w_of(trainer)


@about("update")
def local_sgd_resumes_each_ranks_own_weights(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _local, folder), [0.0, 7.0])
