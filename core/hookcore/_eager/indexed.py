"""Going on in a `DataLoader`'s epoch with another number of ranks, or another batch size."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from hookcore._contracts.protocols import Layout
from hookcore._data.random_state import derive_seed
from hookcore._eager.sampled import FRAMEWORKS, IN_ORDER, REPLICA_COUNTS, SampledSource


class IndexedSource(SampledSource):
    """A loader made of a sampler and an indexable dataset.

    An epoch stays in the order of the sampler that began it, even if the script now has another,
    as one does that uses a distributed sampler only on several ranks.
    """

    def distributed_options(self) -> dict[str, Any] | None:
        """What decides the next order, if the framework's own distributed sampler makes it."""
        return None

    def stock_batches(self, name: str, size: int, distributed: dict[str, Any] | None) -> Any:
        """A batch sampler over the dataset, with the framework's sampler `name` and its defaults,
        or with those `distributed_options` and a "rank" among so many "ranks"."""
        raise NotImplementedError

    def _splits(self) -> bool:
        kind = type(self._sampler)
        is_usual = kind.__name__ in ("BatchSampler", "DistributedBatchSampler")
        return self.batched and is_usual and kind.__module__.partition(".")[0] in FRAMEWORKS

    def _own_maker(self) -> dict[str, Any]:
        inner, name = self._samplers[-1], self.signature()["sampler"]
        is_named = name in (*IN_ORDER, "RandomSampler") and self._is_stock() and self._splits()
        is_whole = is_named and len(inner) == len(self.loader.dataset)
        return {
            "sampler": name,
            # Whether `stock_batches` gives the same order from the name alone.
            "is plain": is_whole and not getattr(inner, "replacement", False),
            "distributed": self.distributed_options(),
        }

    def layout(self) -> Layout | None:
        world_size, sampler = self._engine.data_ranks.world_size, self._sampler
        replicas = max(getattr(it, name, 1) for it in self._samplers for name in REPLICA_COUNTS)
        if self.distributed_options() is not None and self._splits():
            count = len(self.loader.dataset) if replicas == world_size else None
        elif replicas != 1 or not (self._divided or world_size == 1):
            count = None
        else:
            counted = sampler.sampler if self._splits() else sampler
            count = len(counted) if hasattr(counted, "__len__") else None
        if count is None or not self._splits():
            return None if count is None else Layout(count, 1, world_size, splits=False)
        return Layout(count, sampler.batch_size, world_size, True, sampler.drop_last)

    def has_the_order_of(self, state: Any) -> bool:
        def order(maker: dict[str, Any]) -> Any:
            return maker["sampler"], {**(maker["distributed"] or {}), "epoch": None}

        saved = state and state.get("maker")
        return not saved or order(saved) == order(self._own_maker())

    def can_repeat(self, state: Any, signature: dict[str, Any]) -> bool:
        maker, own = _maker_in(state, signature), self.signature()
        if maker["distributed"] or "Distributed" in maker["sampler"]:
            return bool(maker["distributed"]) and self._splits()
        if maker["sampler"] == own["sampler"]:
            return self._splits() or signature["batch size"] == own["batch size"]
        has_generators = state["at start"].get("generators", {}).keys() <= self._order.get().keys()
        return bool(maker["is plain"]) and has_generators and self._splits()

    def origin(self, saved: dict[str, Any]) -> tuple[Any, int]:
        return {
            **{key: saved[key] for key in ("layout", "position", "random at start")},
            "at start": saved["source"]["at start"],
            "maker": _maker_in(saved["source"], saved["signature"]),
        }, 0

    def order(self, epoch: int, origin: Any, state: Any) -> Sequence[Any]:
        if begun := origin or state:
            self._load_order(begun["at start"])
        maker = self._maker = begun["maker"] if begun else self._own_maker()
        self._at_start, self.epoch = self._order_state(), epoch
        if origin is not None:
            with self._random.forked():
                self._random.set(origin["random at start"])
                return self._rest_of(origin, self._epochs_seed(epoch))
        if self._common_seed is None:
            self._common_seed = self._engine.data_ranks.broadcast(self.draw_seed())
        self._seed = self._common_seed
        self.worker_seed = derive_seed(self._seed, self._engine.data_ranks.rank)
        with self._random.forked(derive_seed(self._seed, epoch)):
            if maker["distributed"]:
                alone = {**maker["distributed"], "epoch": epoch, "rank": 0, "ranks": 1}
                return [it for batch in self.stock_batches("", 1, alone) for it in batch]
            return list(self._batches_of(maker, 1).sampler)

    def _batches_of(self, maker: dict[str, Any], size: int) -> Any:
        if maker["sampler"] != self.signature()["sampler"]:
            return self.stock_batches(maker["sampler"], size, None)
        if not self._splits():
            return self._sampler
        resized = copy.copy(self._sampler)
        resized.batch_size = size
        return resized

    def _rest_of(self, origin: dict[str, Any], seed: int) -> list[Any]:
        """What the saved run had not yet read, found by making its batches again."""
        (size, ranks), position, maker = origin["layout"], origin["position"], origin["maker"]
        if maker["distributed"]:
            options = ({**maker["distributed"], "rank": it, "ranks": ranks} for it in range(ranks))
            each = [list(self.stock_batches("", size, it)) for it in options]
            used = {it for own in each for batch in own[:position] for it in batch}
            turns = zip(*(own[position:] for own in each), strict=True)
            rest = dict.fromkeys(it for turn in turns for batch in turn for it in batch)
            return [it for it in rest if it not in used]  # without the sampler's padding
        sampler = self._batches_of(maker, size)
        batches = list(self._index_batches(sampler, seed, is_divided=ranks > 1))[position * ranks :]
        return [it for batch in batches for it in batch] if self._splits() else batches

    def read(self, epoch: int, position: int, units: Sequence[Any], state: Any) -> Iterator[Any]:
        if state is not None:
            self.augmentation.set(state["augmentation"])
        size = self._sampler.batch_size if self._splits() else 0
        starts = range(0, len(units), size or 1)
        indices = self._my_share(units[at : at + size] if size else units[at] for at in starts)
        rank, seed = self._engine.data_ranks.rank, derive_seed(self._seed or 0, epoch)
        return self.fetch(
            (derive_seed(seed, rank, at), it) for at, it in enumerate(indices, position)
        )


def _maker_in(state: Any, signature: dict[str, Any]) -> dict[str, Any]:
    in_format_1 = {"sampler": signature["sampler"], "is plain": False, "distributed": None}
    return state.get("maker") or in_format_1
