"""Loaders made of a sampler and an indexable dataset, as in PyTorch and Paddle."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any

from hookcore._contracts.protocols import Engine, Source
from hookcore._data.arrays import share_of
from hookcore._data.batches import fingerprint
from hookcore._data.checksums import checksum_of_members, checksums_of
from hookcore._data.generators import Generators
from hookcore._data.holdings import is_column
from hookcore._data.objects import attributes_of
from hookcore._data.parts import parts_of
from hookcore._data.random_state import RandomState, derive_seed
from hookcore._data.spot_checks import dataset_checksum

_CHUNK = 16  # few enough for a sampler that reacts to training, enough to spread the cost
REPLICA_COUNTS = ("num_replicas", "nranks")
IN_ORDER = {"SequentialSampler", "SequenceSampler"}
FRAMEWORKS = {"torch", "torchdata", "paddle", "builtins"}
_SHUFFLERS = {"RandomSampler", "WeightedRandomSampler", "SubsetRandomSampler"}


class SampledSource(Source):
    """Runs the loader's sampler itself, so that skipping batches reads no samples.

    Each batch gets a seed from its place in the run, with which a worker process loads it.
    Random augmentation is then the same whichever worker does it, and after a resume.
    """

    exact = True

    def __init__(
        self,
        loader: Any,
        sampler: Any,
        engine: Engine,
        *,
        batched: bool,
        persistent: bool,
        training: bool,
        shard: bool,
    ) -> None:
        self.loader, self._sampler, self._engine = loader, sampler, engine
        self.batched, self._persistent, self._training = batched, persistent, training
        self._random = RandomState(engine.random)
        self._samplers = parts_of(sampler, ["sampler"])
        datasets = parts_of(loader.dataset)
        self._order = Generators([loader, *self._samplers], engine, [*datasets, loader.collate_fn])
        for depth, part in enumerate(self._samplers):
            if hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
                self._order.include(f"sampler {depth}", part)
        self.augmentation = Generators([*datasets, loader.collate_fn], engine)
        folds = [it for it in self._samplers if type(it).__name__ == "SubsetRandomSampler"]
        self._holders = [*datasets, *folds]
        self._checksum = dataset_checksum(self._holders, engine.tensors)
        self.epoch = 0
        self._seed: int | None = None
        self._at_start: dict[str, Any] = {}
        self._common_seed: int | None = None
        self._maker: dict[str, Any] | None = None
        self._divided = shard and self._needs_dividing()

    @abstractmethod
    def draw_seed(self) -> int:
        """Draw what the framework's loader would draw when a pass starts."""

    @abstractmethod
    def fetch(self, jobs: Iterator[tuple[int, Any]]) -> Iterator[Any]:
        """Load a batch for each seed and its indices, drawing nothing to do so."""

    def length(self) -> int | None:
        try:
            count = len(self._sampler)
        except (TypeError, NotImplementedError):
            self.exact = False
            return None
        # Custom samplers are often unsure of their length.
        self.exact = self._is_stock()
        if not self._divided:
            return count
        ranks = self._engine.data_ranks
        if self._training:
            return -(-count // ranks.world_size)
        return len(range(ranks.rank, count, ranks.world_size))

    def open(self, epoch: int) -> Iterator[Any]:
        return self._open(epoch, 0)

    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        if state is not None:
            self._load_order(state["at start"])
        batches = self._open(epoch, position)
        if state is not None:
            self.augmentation.set(state["augmentation"])
        return batches

    def state(self) -> dict[str, Any]:
        return {
            "at start": self._at_start,
            "now": self._order_state(),
            "augmentation": self.augmentation.get(),
            "maker": self._maker,
        }

    def load(self, state: Any) -> None:
        if "now" in state:  # it may have been saved by a loader of another kind
            self._load_order(state["now"])
            self.augmentation.set(state["augmentation"])

    def signature(self) -> dict[str, Any]:
        dataset = self.loader.dataset
        return {
            "number of samples": len(dataset) if hasattr(dataset, "__len__") else None,
            "batch size": getattr(self._sampler, "batch_size", None),
            "sampler": type(self._samplers[-1]).__name__,
            **({} if self._checksum is None else {"checksum of some samples": self._checksum}),
        }

    def checksums(self) -> dict[str, str]:
        found = checksums_of(self._holders, self._engine.tensors)
        # A fold may be a sampler's indices, or stand in the place of a sampler or its batches.
        held = [self._sampler, getattr(self._sampler, "sampler", None)]
        held += [attributes_of(it).get("indices") for it in self._samplers]
        fold = next(filter(is_column, held), None)
        if fold is not None and (checksum := checksum_of_members(fold, self._engine.tensors)):
            found["the sampler's indices"] = checksum
        return found

    def _order_state(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "common seed": self._common_seed,
            "generators": self._order.get(),
        }

    def _load_order(self, state: dict[str, Any]) -> None:
        self._seed, self._common_seed = state["seed"], state.get("common seed")
        self._order.set(state["generators"])

    def _open(self, epoch: int, position: int) -> Iterator[Any]:
        self._at_start, self.epoch = self._order_state(), epoch
        self._maker, ranks = self._own_maker(), self._engine.data_ranks
        seed = self._epochs_seed(epoch)
        if self._divided:
            seed = ranks.broadcast(seed)
        sampler, to_skip = self._sampler_from(position)
        indices = self._index_batches(sampler, seed, is_divided=self._divided)
        if self._divided:
            indices = self._my_share(indices)
        deque(islice(indices, to_skip), maxlen=0)
        return self.fetch(
            (derive_seed(seed, ranks.rank, at), batch) for at, batch in enumerate(indices, position)
        )

    @abstractmethod
    def _own_maker(self) -> dict[str, Any]:
        """What makes the order of the epoch that begins now, as plain data."""

    def _epochs_seed(self, epoch: int) -> int:
        if self._seed is None or not self._persistent:
            self._seed = self.draw_seed()
        self.worker_seed = derive_seed(self._seed, self._engine.data_ranks.rank)
        return derive_seed(self._seed, epoch)

    def _sampler_from(self, position: int) -> tuple[Any, int]:
        """A sampler, and how many of its batches lie before `position`.

        The usual one is wound forward by indices, which is quicker than making their batches.
        """
        is_usual = type(self._sampler).__name__ == "BatchSampler" and self._is_stock()
        if not position or self._divided or not is_usual:
            return self._sampler, position
        rest = copy.copy(self._sampler)
        start = position * rest.batch_size
        if type(rest.sampler).__name__ in IN_ORDER:
            rest.sampler = range(start, len(rest.sampler))
        else:
            rest.sampler = islice(rest.sampler, start, None)
        return rest, 0

    def _index_batches(self, sampler: Any, seed: int, *, is_divided: bool) -> Iterator[Any]:
        """The sampler's batches, with its draws kept apart from the training step's.

        The first draws from the global state, as the framework's loader would. Later ones
        must not, because a resumed run does not repeat the steps in between.
        """
        with self._random.forked(seed) if is_divided else nullcontext():
            batches = iter(sampler)
            first = list(islice(batches, 1))
        # The frameworks' own samplers draw from the global state only at the start.
        return chain(first, batches if self._is_stock() else self._isolated(batches, seed))

    def _isolated(self, batches: Iterator[Any], seed: int) -> Iterator[Any]:
        while True:
            seed = derive_seed(seed)
            with self._random.forked(seed):
                chunk = list(islice(batches, _CHUNK))
            yield from chunk
            if len(chunk) < _CHUNK:
                return

    def _is_stock(self) -> bool:
        packages = {type(part).__module__.partition(".")[0] for part in self._samplers}
        return packages <= FRAMEWORKS

    def _my_share(self, indices: Iterator[Any]) -> Iterator[Any]:
        rank, world_size = self._engine.data_ranks.rank, self._engine.data_ranks.world_size
        self.repeats_last_batch = False
        while group := list(islice(indices, world_size)):
            if self._training and self.batched and len(group) < world_size:
                combined = [index for batch in group for index in batch]
                self.repeats_last_batch = len(combined) < world_size
                yield share_of(combined, rank, world_size)
            elif rank < len(group):
                yield group[rank]
            elif self._training:
                yield group[rank % len(group)]

    def _needs_dividing(self) -> bool:
        """Whether all ranks would otherwise read the same samples."""
        ranks, dataset = self._engine.data_ranks, self.loader.dataset
        if any(getattr(it, name, 1) != 1 for it in self._samplers for name in REPLICA_COUNTS):
            if self._training or not self._is_stock():
                return False
            # Distributed samplers repeat samples to even out the ranks; evaluation must not.
            every = range(len(dataset))
            size = self._sampler.batch_size if self.batched else 1
            starts = every[::size]
            self._sampler = (
                [list(every[at : at + size]) for at in starts] if self.batched else every
            )
            self._samplers = [self._sampler]
            return True
        before = self.state()
        if type(self._samplers[-1]).__name__ in _SHUFFLERS:
            self._order.set(ranks.broadcast(self._order.get()))
        order = self._order.get()
        with self._random.forked(0):
            first = list(islice(self._sampler, 1))
            first = first[0][:2] if first and self.batched else first
            samples = fingerprint([dataset[index] for index in first], self._engine.tensors)
        self.load(before)
        view = repr((self.signature(), first, samples if not self.augmentation.found else None))
        is_duplicated = len(set(ranks.all_gather(view))) == 1
        if is_duplicated:
            self._order.set(order)
        return is_duplicated
