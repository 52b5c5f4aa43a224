"""Paddle's loaders.

Without workers, Paddle's own iterator reads ahead on a thread that shares NumPy's random state
with training, so that no two runs agree. Here such a loader is read on the training thread.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import paddle
from paddle.io import BatchSampler, DataLoader, DistributedBatchSampler, IterableDataset

from hookcore._data.random_state import RandomState
from hookcore._data.sources import StreamSource
from hookcore._eager.indexed import IndexedSource
from hookcore._eager.workers import SeededBatches
from hookcore.backends.paddle import _private
from hookcore.engine import Engine, Source


def source_for(data: Any, engine: Engine, *, training: bool, shard: bool) -> Source | None:
    if not isinstance(data, DataLoader) or type(data).__iter__ is not DataLoader.__iter__:
        return None
    if isinstance(data.dataset, IterableDataset):
        return None if data.num_workers else StreamSource(_Stream(data), engine, training, shard)
    batched = data.batch_sampler is not None
    return _LoaderSource(
        data,
        data.batch_sampler if batched else range(len(data.dataset)),
        engine,
        batched=batched,
        persistent=False,
        training=training,
        shard=shard,
    )


class _Stream:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        loader, collate = self.loader, _private.collate_function(self.loader)
        samples = iter(loader.dataset)
        if not loader.auto_collate_batch:
            yield from map(collate, samples)
            return
        size = loader.batch_sampler.batch_size
        while batch := list(islice(samples, size)):
            if len(batch) == size or not loader.drop_last:
                yield collate(batch)


def _load_batch(dataset: Any, collate: Any, batched: bool, indices: Any) -> Any:
    return collate([dataset[index] for index in indices] if batched else dataset[indices])


class _Jobs:
    """A batch sampler in which each batch is one job."""

    def __init__(self, jobs: Iterator[tuple[int, Any]]) -> None:
        self._jobs = jobs

    def __iter__(self) -> Iterator[list[tuple[int, Any]]]:
        return ([job] for job in self._jobs)


def _only(batches: list[Any]) -> Any:
    return batches[0]


class _LoaderSource(IndexedSource):
    kind = "LoaderSource"

    def draw_seed(self) -> int:
        # Paddle draws one only for workers; leaving it out keeps a plain loop's order.
        if self.loader.num_workers:
            return int(np.random.randint(0, sys.maxsize, dtype=np.int64))
        with RandomState(self._engine.random).forked():
            return int(np.random.randint(0, sys.maxsize, dtype=np.int64))

    def distributed_options(self) -> dict[str, Any] | None:
        sampler = self.loader.batch_sampler
        if type(sampler) is not DistributedBatchSampler:
            return None
        return {"shuffle": sampler.shuffle, "epoch": sampler.epoch}

    def stock_batches(self, name: str, size: int, distributed: dict[str, Any] | None) -> Any:
        dataset = self.loader.dataset
        if distributed is None:
            return BatchSampler(dataset, shuffle=name == "RandomSampler", batch_size=size)
        options = (distributed[name] for name in ("ranks", "rank", "shuffle"))
        sampler = DistributedBatchSampler(dataset, size, *options)
        sampler.set_epoch(distributed["epoch"])
        return sampler

    def fetch(self, jobs: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        loader, collate = self.loader, _private.collate_function(self.loader)
        load = partial(_load_batch, loader.dataset, collate, self.batched)
        if loader.num_workers == 0:
            return (load(indices) for _, indices in jobs)
        dataset = SeededBatches(self, load, paddle.seed)
        workers = DataLoader(
            dataset,
            batch_sampler=_Jobs(jobs),
            collate_fn=_only,
            worker_init_fn=dataset,
            places=loader.places,
            num_workers=loader.num_workers,
            use_buffer_reader=loader.use_buffer_reader,
            prefetch_factor=loader.prefetch_factor,
            use_shared_memory=loader.use_shared_memory,
            timeout=loader.timeout,
        )
        with RandomState(self._engine.random).forked(self.worker_seed):
            batches: Iterator[Any] = iter(workers)
        return batches
