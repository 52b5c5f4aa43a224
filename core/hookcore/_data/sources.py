"""Choosing how to read a loader, and reading those that no backend knows."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from hookcore._contracts.errors import ConfigError, warn
from hookcore._contracts.protocols import Engine, Layout, Source
from hookcore._data.arrays import ArrayLoader, ArraySource
from hookcore._data.batches import fingerprint
from hookcore._data.checksums import checksum_of, checksums_of
from hookcore._data.generators import Generators
from hookcore._data.holdings import datasets_in
from hookcore._data.hugging_face import has_shuffle_buffer
from hookcore._data.objects import attributes_of
from hookcore._data.parts import parts_of
from hookcore._data.random_state import RandomState
from hookcore._data.sizes import doubt_in, leading_size
from hookcore._data.spot_checks import dataset_checksum
from hookcore._data.subsets import refuse_partial_overlap
from hookcore._data.workers import shield, unshield

_log = logging.getLogger("hookcore")

_TO_SAMPLES = ("dataset", "datasets", "loader", "parents", "_source", "_data_source")
"""The attributes that lead from a loader to its data. The last three are grain's."""


class PerRank:
    """Marks `data` as this rank's own shard, so that it is neither split between ranks nor checked
    for duplicates."""

    def __init__(self, data: Iterable[Any]) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)


def unwrapped(data: Any) -> Any:
    return data.data if isinstance(data, PerRank) else data


def is_one_shot(data: Any) -> bool:
    """Whether `data` is an iterator that cannot start again, such as a generator."""
    data = unwrapped(data)
    restarts = getattr(getattr(type(data), "__iter__", None), "__code__", None)
    # A class whose __iter__ does more than return self usually rewinds there.
    return isinstance(data, Iterator) and not (restarts and restarts.co_names)


def source_for(data: Any, what: str, engine: Engine, *, training: bool) -> Source:
    has_peers = engine.ranks.world_size > 1
    shard = has_peers and not isinstance(data, PerRank)
    data = unwrapped(data)
    _check_is_batches(data, what)
    if has_peers:
        engine.check_layout(divides_data=shard, training=training)
    if shard:
        refuse_partial_overlap(datasets_in(data), what, engine)
    if isinstance(data, ArrayLoader) and type(data).__iter__ is ArrayLoader.__iter__:
        return ArraySource(data, engine, training, shard)
    native = engine.source(data, training=training, shard=shard)
    if native is not None:
        return native
    if type(data) in (list, tuple, range):
        return _ListSource(data, engine, training, shard)
    return StreamSource(data, engine, training, shard)


def _check_is_batches(data: Any, what: str) -> None:
    def is_array(value: Any) -> bool:
        return hasattr(value, "shape") and hasattr(value, "dtype")

    # A tuple of arrays is nearly always (x, y), which would train on x, then on y.
    is_columns = type(data) is tuple and len(data) > 1 and all(map(is_array, data))
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if is_array(data) or is_columns or isinstance(data, Mapping | str | bytes) or not iterable:
        raise ConfigError(
            f"{what} must be an iterable of batches, not {type(data).__name__}. "
            "To make batches of arrays, use ArrayLoader(arrays, batch_size)."
        )


class Unread:
    """Data that a host reads by itself, as far as the run's identity needs it."""

    def __init__(self, data: Any, engine: Engine) -> None:
        self._data, self._tensors = unwrapped(data), engine.tensors

    def signature(self) -> dict[str, Any]:
        return {}

    def checksums(self) -> dict[str, str]:
        parts = parts_of(self._data, _TO_SAMPLES)
        return checksums_of([it for it in parts if not hasattr(it, "num_workers")], self._tensors)


class _ListSource(Source):
    kind = "ListSource"
    exact, may_draw = True, False

    def __init__(self, batches: Sequence[Any], engine: Engine, training: bool, shard: bool) -> None:
        self._batches, self._tensors = batches, engine.tensors
        self._share = slice(None)
        ranks = self._ranks = engine.data_ranks
        if shard:
            everyone = ranks.all_gather((len(batches), self._contents()))
            if len(set(everyone)) == 1 and everyone[0][1] is not None:
                self._share = slice(ranks.rank, None, ranks.world_size)
                if training and engine.ranks.rank == 0 and ranks.world_size > 1:
                    _log.info("Every rank has the same list of batches, so they take turns in it.")

    def length(self) -> int:
        return len(range(len(self._batches))[self._share])

    def open(self, epoch: int) -> Iterator[Any]:
        return iter(self._batches[self._share] if self._share.step else self._batches)

    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        return map(self._batches.__getitem__, range(len(self._batches))[self._share][position:])

    def signature(self) -> dict[str, Any]:
        return {"checksum of some batches": self._contents()}

    def checksums(self) -> dict[str, str]:
        checksum = checksum_of(list(self._batches), self._tensors)
        return {"the batches": checksum} if checksum else {}

    def batch_size(self) -> int | None:
        size = leading_size(self._batches[0]) if self._batches else None
        return None if doubt_in(size) else size

    def layout(self) -> Layout | None:
        world_size = self._ranks.world_size
        layout = Layout(len(self._batches), 1, world_size, splits=False, drop_last=True)
        return layout if self._share.step or world_size == 1 else None

    def order(self, epoch: int, origin: Any, state: Any) -> Sequence[Any]:
        return range(len(self._batches))

    def read(self, epoch: int, position: int, units: Sequence[Any], state: Any) -> Iterator[Any]:
        return map(self._batches.__getitem__, units[self._share])

    def _contents(self) -> int | None:
        count = len(self._batches)
        some = [self._batches[at] for at in (0, count // 2, -1) if count]
        return fingerprint(some, self._tensors)


class StreamSource(Source):
    """Any iterable. It goes back to a position through its own state, or else by replay."""

    kind = "StreamSource"

    def __init__(self, data: Any, engine: Engine, training: bool, shard: bool) -> None:
        self._data, self._engine, self._training = data, engine, training
        self._shard = shard and engine.data_ranks.world_size > 1
        self._has_state = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
        self._generators = Generators(parts_of(data), engine)
        held = [] if self._has_state else parts_of(data, _TO_SAMPLES)
        self._checksum = dataset_checksum(held, engine.tensors)
        self._has_state = self._has_state and not has_shuffle_buffer(data)
        self._loaders = [it for it in datasets_in(data) if "num_workers" in attributes_of(it)]
        self._iterator: Any = None
        self._at_start: dict[str, Any] = {}
        self._first_batch: int | None = None
        self._loaded: Any = None
        self._may_be_spent = False

    def length(self) -> int | None:
        try:
            return len(self._data)
        except (TypeError, NotImplementedError, ValueError, RuntimeError, OverflowError):
            return None

    def open(self, epoch: int) -> Iterator[Any]:
        self._at_start = self._generators.get()
        first = list(islice(self._start(), 1))
        if not first and self._may_be_spent:  # its state said "at the end", and now it has left
            first = list(islice(self._start(), 1))
        self._may_be_spent = False
        batches = chain(first, self._iterator)
        if self._training or self._shard:
            self._first_batch = fingerprint(first, self._engine.tensors)
        if self._shard and self._is_duplicated():
            if self._training:
                raise ConfigError(
                    f"Every rank's {type(self._data).__name__} starts with the same batch, so all "
                    "would train on the same data. Give each rank its own shard (trainer.rank, "
                    "trainer.world_size), or wrap it in hookcore.PerRank if this is intended."
                )
            return islice(
                batches, self._engine.data_ranks.rank, None, self._engine.data_ranks.world_size
            )
        return batches

    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        state = state or {}
        self._at_start, self._first_batch = state.get("at start", {}), state.get("first batch")
        self._generators.set(self._at_start)
        self.random_after_first = None
        if self._has_state and "loader" in state:
            self._data.load_state_dict(state["loader"])
            batches = self._start()
        else:
            batches = self._start()
            if "iterator" in state and hasattr(batches, "set_state"):
                batches.set_state(state["iterator"])
            elif position:
                self._replay(batches, position)
        self._generators.set(state.get("generators", {}))
        return batches

    def state(self) -> Any:
        if self._iterator is None:  # asking a StatefulDataLoader now would start it
            return self._loaded
        state = {
            "at start": self._at_start,
            "first batch": self._first_batch,
            "generators": self._generators.get(),
        }
        if self._has_state:
            state["loader"] = self._data.state_dict()
        elif hasattr(self._iterator, "get_state"):  # grain
            state["iterator"] = self._iterator.get_state()
        return state

    def state_between_passes(self) -> Any:
        return {"generators": self._generators.get()}

    def load(self, state: Any) -> None:
        self._loaded, self._iterator = state, None
        self._generators.set(state.get("generators", {}))
        if self._has_state and "loader" in state:
            self._data.load_state_dict(state["loader"])
            self._may_be_spent = True

    def signature(self) -> dict[str, Any]:
        return {} if self._checksum is None else {"checksum of some samples": self._checksum}

    def checksums(self) -> dict[str, str]:
        return Unread(self._data, self._engine).checksums()

    def batch_size(self) -> int | None:
        sizes = (getattr(it, "batch_size", None) for it in parts_of(self._data))
        return next((it for it in sizes if isinstance(it, int)), None)

    def close(self) -> None:
        self._iterator = None
        unshield(self._loaders)

    def start_persistent_workers(self) -> None:
        """A loader draws their seed in its first epoch alone, which a resumed run has behind it."""
        for loader in () if self._has_state else self._loaders:
            if getattr(loader, "persistent_workers", None) is True:
                shield([loader])
                with RandomState(self._engine.random).forked():
                    iter(loader)

    def _start(self) -> Iterator[Any]:
        shield(self._loaders)
        batches: Iterator[Any] = iter(self._data)
        self._iterator = batches
        return batches

    def _is_duplicated(self) -> bool:
        everyone = set(self._engine.data_ranks.all_gather(self._first_batch))
        return len(everyone) == 1 and None not in everyone

    def _replay(self, batches: Iterator[Any], position: int) -> None:
        name = type(self._data).__name__
        _log.info(
            "Replaying %d batches of %s to find the position; with state_dict and "
            "load_state_dict it would resume at once.",
            position,
            name,
        )
        first = fingerprint(list(islice(batches, 1)), self._engine.tensors)
        if self._first_batch not in (None, first):
            warn(
                f"The resumed run will differ from an uninterrupted one: the data ({name}) does "
                "not start this epoch with the batch that it did before."
            )
        else:
            self.random_after_first = RandomState(self._engine.random).get()
        deque(islice(batches, position - 1), maxlen=0)
