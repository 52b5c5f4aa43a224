"""Recomputing running statistics for weights that training never had, such as an average."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._data.cutting import cut
from hookcore._data.sources import is_one_shot, source_for
from hookcore._state.memento import data_kept_as_it_is
from hookcore._state.run_state import RunState


def recompute(state: RunState, fn: Any, data: Any, limit: int | None) -> None:
    engine, ranks = state.engine, state.engine.ranks
    if state.phase.mode != "train":
        raise ConfigError("recompute_statistics cannot run in an evaluation or a prediction.")
    if not engine.weights.has_statistics():
        return
    if fn is None:
        raise ConfigError("Recomputing the running statistics needs a loss_fn or an eval_fn.")
    measure = engine.statistician(fn)
    if data is None or is_one_shot(data):
        what = "there is none" if data is None else f"a {type(data).__name__} cannot start again"
        raise ConfigError(
            f"Recomputing the running statistics needs training data, and {what}. Give a list or "
            "a loader, as in SwaHook(data=...)."
        )
    if limit == 0:
        return
    count = 0

    def in_step(batches: Iterator[Any]) -> Iterator[Any]:
        """All ranks take as many, since a layer may talk to the others."""
        nonlocal count
        while not ranks.maximum([not (taken := list(islice(batches, 1)))])[0]:
            count += 1
            yield engine.tensors.to_device(taken[0])

    with state.random.forked(), data_kept_as_it_is([data], engine):
        source = source_for(data, "The data for the statistics", engine, training=True)
        with closing(source):
            batches = islice(source.open(state.progress.epoch), limit)
            most = state.part_sizes.in_training
            own = measure(in_step(part for it in batches for part in cut(it, most)))
    if not count:
        raise ConfigError("The data for the running statistics is empty: it gave no batch.")
    everyone = ranks.all_gather(own)
    state.weights.overwrite({name: _mean([it[name] for it in everyone]) for name in everyone[0]})


def _mean(arrays: list[Any]) -> Any:
    import numpy as np

    first = arrays[0]
    if first.dtype.kind != "f" or any(it.shape != first.shape for it in arrays):
        return first
    return np.array(np.mean(arrays, 0, np.float64), first.dtype)
