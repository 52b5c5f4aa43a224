"""PyTorch's loaders."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from hookcore._data.parts import parts_of
from hookcore._data.sources import StreamSource
from hookcore._eager.indexed import IndexedSource
from hookcore._eager.workers import SeededBatches
from hookcore.backends.torch._accelerate.data import (
    PreparedSource,
    is_for_one_process,
    is_prepared,
    unprepared,
)
from hookcore.engine import Engine, Source

_KNOWN_LOADERS = (
    "torch.utils.data.dataloader",
    "torchdata.stateful_dataloader.stateful_dataloader",
)


def source_for(data: Any, engine: Engine, *, training: bool, shard: bool) -> Source | None:
    """Take over a loader of indexable data, unless it has ways or state of its own."""
    if is_prepared(data) and training and not (shard and is_for_one_process()):
        return PreparedSource(data, engine)
    if is_prepared(data):
        plain = unprepared(data, whole=shard)
        source = source_for(plain, engine, training=training, shard=shard)
        return source or StreamSource(plain, engine, training, shard)
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return None
    if type(data).__iter__.__module__ not in _KNOWN_LOADERS:
        return None
    if hasattr(data, "state_dict") and any(
        hasattr(it, "state_dict") for it in parts_of(data.dataset)
    ):
        return None
    batched = data.batch_sampler is not None
    return _LoaderSource(
        data,
        data.batch_sampler if batched else data.sampler,
        engine,
        batched=batched,
        persistent=data.persistent_workers,
        training=training,
        shard=shard,
    )


def _load_batch(dataset: Any, collate: Any, batched: bool, indices: Any) -> Any:
    if not batched:
        return collate(dataset[indices])
    if getattr(dataset, "__getitems__", None):
        return collate(dataset.__getitems__(indices))
    return collate([dataset[index] for index in indices])


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


class _Jobs:
    """A sampler whose contents change while persistent workers stay."""

    current: Iterator[tuple[int, Any]]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return self.current


def _unchanged(batch: Any) -> Any:
    return batch


class _LoaderSource(IndexedSource):
    kind = "LoaderSource"
    _workers: DataLoader[Any] | None = None

    def draw_seed(self) -> int:
        return int(torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator))

    def distributed_options(self) -> dict[str, Any] | None:
        sampler = getattr(self.loader.batch_sampler, "sampler", None)
        if type(sampler) is not DistributedSampler:
            return None
        return {name: getattr(sampler, name) for name in ("shuffle", "seed", "drop_last", "epoch")}

    def stock_batches(self, name: str, size: int, distributed: dict[str, Any] | None) -> Any:
        every: Any = range(len(self.loader.dataset))
        sampler: Any = SequentialSampler(every)
        if distributed is not None:
            options = {name: distributed[name] for name in ("rank", "shuffle", "seed", "drop_last")}
            sampler = DistributedSampler(every, distributed["ranks"], **options)
            sampler.set_epoch(distributed["epoch"])
        elif name == "RandomSampler":
            sampler = RandomSampler(every, generator=self.loader.generator)
        return BatchSampler(sampler, size, drop_last=False)

    def fetch(self, jobs: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        loader = self.loader
        load = partial(_load_batch, loader.dataset, loader.collate_fn, self.batched)
        if loader.num_workers == 0:
            return (load(indices) for _, indices in jobs)
        if self._workers is None:
            self._jobs = _Jobs()
            self._workers = self._start_workers(SeededBatches(self, load, _seed))
            if loader.persistent_workers and self.epoch:
                self._start_as_in_first_epoch(self._workers)
        self._jobs.current = jobs
        self._workers.generator.manual_seed(self.worker_seed)
        return iter(self._workers)

    def _start_as_in_first_epoch(self, workers: DataLoader[Any]) -> None:
        """Persistent workers keep the dataset as it was when the unbroken run started them."""
        told = [it for it in parts_of(self.loader.dataset) if hasattr(it, "set_epoch")]
        if told:
            for part in told:
                part.set_epoch(0)
            self._jobs.current = iter(())
            workers.generator.manual_seed(self.worker_seed)
            list(workers)
            for part in told:
                part.set_epoch(self.epoch)

    def _start_workers(self, dataset: Any) -> DataLoader[Any]:
        loader = self.loader
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=self._jobs,
            collate_fn=_unchanged,
            worker_init_fn=dataset,
            generator=torch.Generator(),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    def close(self) -> None:
        self._workers = None
