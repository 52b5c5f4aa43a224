"""A run goes on with another number of processes, or another batch size."""

import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, CheckpointError, ConfigError, HookcoreWarning
from hookcore.conformance._expect import close, equal, raises, warns
from hookcore.conformance._fixtures import On, Stream, dot_trainer, mlp_trainer, ones, rows, samples
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import Ranks, on_ranks
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook

_COUNT = 53
_KINDS = ("arrays", "loader", "distributed")


class _Numbered:
    x, y = samples(_COUNT)

    def __len__(self) -> int:
        return _COUNT

    def __getitem__(self, index: int) -> Any:
        return self.x[index], self.y[index], np.int32(index)


def _data(kit: Kit, kind: str, size: int, world_size: int) -> Any:
    if kind == "arrays":
        return ArrayLoader((_Numbered.x, _Numbered.y, np.arange(_COUNT)), size, shuffle=True)
    if kind == "distributed" and world_size > 1:  # as a script for any world size has it
        return kit.distributed_loader(_Numbered(), size, shuffle=True)
    return kit.loader(_Numbered(), size, shuffle=True)


def _go_on(
    kit: Kit, rank: int, folder: Path, kind: str, size: int, limits: Any, global_batch: int | None
) -> Any:
    """The weights, and the samples that this rank has had in each update."""
    seen = On(
        before_train_iter=lambda it: [int(at) for own in it.batches for at in it.to_numpy(own[2])]
    )
    hooks = seen, BackwardHook(global_batch=global_batch)
    trainer = mlp_trainer(kit, *hooks, kind="momentum", work_dir=folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*but random draws and rounding change", HookcoreWarning)
        trainer.fit(_data(kit, kind, size, trainer.world_size), **limits)
    return trainer.get_weights(), seen.seen


def _in_legs(kit: Kit, legs: Any, folder: Path, kind: str, global_batch: int | None) -> Any:
    """Each leg is ranks (None for this process), a batch size and limits."""
    updates: list[list[int]] = []
    for ranks, size, limits in legs:
        job = folder, kind, size, limits, global_batch
        if isinstance(ranks, Ranks):
            ranks.send(_go_on, job, False)
            results = ranks.results()
        else:
            results = on_ranks(kit, _go_on, *job) if ranks else [_go_on(kit, 0, *job)]
        updates += [
            sorted(at for it in own for at in it)
            for own in zip(*(it[1] for it in results), strict=True)
        ]
    return results[0][0], updates


def _check_moves(kit: Kit, folder: Path, kind: str, three: Ranks) -> None:
    def until(step: int) -> dict[str, int]:
        return {"max_iters": step}

    # A script that shuffles otherwise when alone cannot keep the order of later epochs.
    last = 5 if kind == "distributed" else 10
    weights, updates = _in_legs(kit, [(2, 3, until(last))], folder / "unbroken", kind, 12)
    equal(sorted(at for it in updates[:5] for at in it), list(range(_COUNT)), "an epoch's samples")
    legs = [(2, 3, until(1)), (None, 4, until(2)), (2, 6, until(3)), (three, 2, until(last))]
    moved = _in_legs(kit, legs, folder / "moved", kind, 12)
    equal(moved[1], updates, f"the samples of each update, with {kind}")
    close(moved[0], weights, f"the weights, with {kind}", tolerance=1e-5)
    for name, first, second in (("down", 2, None), ("up", None, 2)):
        legs = [(first, 5, until(2)), (second, 4, until(3)), (second, 4, until(4))]
        updates = _in_legs(kit, [*legs, (three, 2, {"max_epochs": 1})], folder / name, kind, None)[
            1
        ]
        # A last batch with fewer samples than ranks is given to them all, and counts once.
        seen = [at for it in updates[:-1] for at in it] + list(set(updates[-1]))
        equal(sorted(seen), list(range(_COUNT)), f"the samples without global_batch, with {kind}")


@about("data")
def no_sample_is_repeated_or_missed(kit: Kit, folder: Path) -> None:
    on_ranks(kit, _nothing)
    with closing(Ranks(kit, 3)) as three:
        for kind in _KINDS if kit.loader_is_seeded else _KINDS[:1]:
            _check_moves(kit, folder / kind, kind, three)


def _nothing(kit: Kit, rank: int) -> None:
    """A kit that has no ranks refuses before three are started."""


@about("update")
def another_batch_size_makes_the_same_updates(kit: Kit, folder: Path) -> None:
    for kind in _KINDS[: 1 + kit.loader_is_seeded]:
        unbroken = _in_legs(kit, [(None, 12, {"max_epochs": 2})], folder / kind / "a", kind, 12)
        legs = [
            (None, size, {"max_iters": step}) for size, step in ((3, 2), (6, 5), (4, 6), (4, 10))
        ]
        moved = _in_legs(kit, legs, folder / kind / "b", kind, 12)
        equal(moved[1], unbroken[1], "the samples of each update")
        close(moved[0], unbroken[0], "the weights", tolerance=1e-5)
    with raises(ConfigError, "global_batch=5 is no multiple", "batch size, 2"):
        dot_trainer(kit, BackwardHook(global_batch=5)).fit(rows(1, size=2), max_epochs=1)
    with raises(ConfigError, "batch_size"):
        dot_trainer(kit, BackwardHook(global_batch=4)).fit(Stream(ones(4)), max_epochs=1)


def _read(
    kit: Kit, rank: int, folder: Path, limit: int, as_stream: bool, resume: str = "auto"
) -> Any:
    seen = On(before_train_iter=lambda it: it.to_numpy(it.batches[0]).item())
    data = Stream(rows(*range(rank, 8, 2))) if as_stream else rows(*range(8))
    dot_trainer(kit, seen, work_dir=folder).fit(data, max_epochs=1, max_iters=limit, resume=resume)
    return seen.seen


@about("data")
def a_list_is_divided_anew_and_a_stream_says_that_it_is_not(kit: Kit, folder: Path) -> None:
    equal(on_ranks(kit, _read, folder / "list", 2, False), [[0, 2], [1, 3]])
    with warns("world size was 2 and is 1.*no sample is repeated"):
        equal(_read(kit, 0, folder / "list", 9, False), [4, 5, 6, 7])
    on_ranks(kit, _read, folder / "stream", 2, True)
    with raises(CheckpointError, "Stream cannot be divided anew", '"latest"'):
        _read(kit, 0, folder / "stream", 9, True)
    with warns("Stream cannot be divided anew"):
        _read(kit, 0, folder / "stream", 9, True, "latest")
