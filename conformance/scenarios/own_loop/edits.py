"""After a resume the script's settings count, and only progress is restored."""

import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, CheckpointError, Hook, schedules
from hookcore.conformance._expect import close, equal, raises, warns
from hookcore.conformance._fixtures import (
    Crash,
    On,
    crash_after,
    dot_trainer,
    mean_output,
    ones,
    rows,
    scores,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.hooks import CheckpointHook, EarlyStopHook, LrHook


@about("checkpoints")
def a_new_learning_rate_counts(kit: Kit, folder: Path) -> None:
    dot_trainer(kit, work_dir=folder).fit(ones(2), max_epochs=1)
    with raises(CheckpointError, "learning rate was 0.1 and is 0.5", "No update is left"):
        (trainer := dot_trainer(kit, lr=0.5, work_dir=folder)).fit(ones(2), max_epochs=1)
    equal(w_of(trainer), 0.0, "the weight after the refusal")
    for limit in (2, 2, 3):
        (trainer := dot_trainer(kit, lr=0.5, work_dir=folder)).fit(ones(2), max_epochs=limit)
        close(w_of(trainer), -0.2 - (limit - 1))


@about("checkpoints")
def a_stopped_run_has_no_use_for_a_new_learning_rate(kit: Kit, folder: Path) -> None:
    def fit(lr: float, patience: int) -> float:
        hooks = scores([1, 2, 3]), EarlyStopHook("val/score", "min", patience)
        trainer = dot_trainer(kit, *hooks, lr=lr, work_dir=folder)
        trainer.fit(ones(1), ones(1), max_epochs=9)
        return w_of(trainer)

    close([fit(0.1, 1), fit(0.1, 1)], [-0.2, -0.2])
    with raises(CheckpointError, "No update is left"):
        fit(0.5, 1)
    close(fit(0.5, 2), -0.7)


@about("checkpoints")
def a_scheduler_goes_on_from_its_new_settings(kit: Kit, folder: Path) -> None:
    def rates(work_dir: Path, lr: float, limit: int, **options: Any) -> list[float]:
        model, seen = kit.dot([0.0]), On(after_train_iter=lambda it: it.lr)
        optimizer = kit.optimizer(model, "sgd", lr)
        hooks = [LrHook(scheduler=kit.halving_scheduler(optimizer, lr), **options), seen]
        trainer = kit.trainer(model, optimizer, mean_output, hooks=hooks, work_dir=work_dir)
        trainer.fit(ones(2), max_iters=limit)
        return seen.seen

    line = schedules.Warmup(4, mode="fix", init_lr=0.0)
    cases: dict[str, tuple[dict[str, Any], list[float]]] = {
        "by iteration": ({}, [0.1, 0.05, 0.025]),
        "by epoch": ({"by": "epoch"}, [0.4, 0.2, 0.2]),
        "warm-up": ({"warmup": line}, [0.6, 0.05, 0.025]),
    }
    for name, (options, wanted) in cases.items():
        rates(folder / name, 0.2, 3, **options)
        found = rates(folder / name, 0.8, 5, **options) + rates(folder / name, 0.8, 6, **options)
        close(found, wanted, name)


@about("data", "checkpoints")
def an_epoch_ends_in_the_order_in_which_it_began(kit: Kit, folder: Path) -> None:
    def seen(seed: int, limit: int, size: int = 2) -> list[float]:
        hook = On(after_train_iter=lambda it: it.to_numpy(it.batch)[:, 0].tolist())
        data = ArrayLoader(np.arange(8, dtype="f4")[:, None], size, shuffle=True, seed=seed)
        dot_trainer(kit, hook, work_dir=folder).fit(data, max_iters=limit, max_epochs=2)
        return [it for batch in hook.seen for it in batch]

    found = seen(1, 1) + seen(2, 2)
    with warns("batch size was 2 and is 4"):
        found += seen(3, 9, 4)
    orders = [np.random.RandomState(it).permutation(8).tolist() for it in ([1, 0, 0], [3, 0, 1])]
    equal(found, orders[0] + orders[1])


class _Buffered:
    def __iter__(self) -> Iterator[Any]:
        buffer = list(range(4))
        for value in range(4, 24):
            yield rows(buffer.pop(random.randrange(4)))[0]
            buffer.append(value)
        yield from rows(*buffer)


class _Noisy:
    def __iter__(self) -> Iterator[Any]:
        return (rows(value + random.random() / 2)[0] for value in range(24))


def _stream_run(kit: Kit, work_dir: Path, data: Any, draw: Any, *more: Hook, **options: Any) -> Any:
    def note(trainer: BaseTrainer) -> float:
        draw()  # as dropout would
        return float(trainer.to_numpy(trainer.batch).item())

    seen = On(after_train_iter=note)
    trainer = dot_trainer(kit, seen, CheckpointHook(12), *more, work_dir=work_dir, seed=0)
    trainer.fit(data, max_epochs=1, **options)
    return seen.seen


@about("data", "checkpoints")
def a_stream_that_shares_a_generator_is_exact_or_refused(kit: Kit, folder: Path) -> None:
    cases = [(_Noisy, random.random), (_Buffered, np.random.random), (_Buffered, random.random)]
    for at, (kind, draw) in enumerate(cases):
        unbroken = _stream_run(kit, folder / f"whole-{at}", kind(), draw)
        equal(Counter(map(int, unbroken)), Counter(range(24)), "the samples")
        with raises(Crash):
            _stream_run(kit, folder / str(at), kind(), draw, crash_after(13))
        if at < 2:
            equal(_stream_run(kit, folder / str(at), kind(), draw), unbroken[12:])
    with raises(CheckpointError, "shuffle buffer", "state_dict"):
        _stream_run(kit, folder / "2", _Buffered(), random.random)
    with warns("shuffle buffer"):
        equal(len(_stream_run(kit, folder / "2", _Buffered(), random.random, resume="latest")), 12)
