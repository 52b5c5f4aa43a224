"""Prepared loaders. In training they are read as a plain loop reads them, since accelerate
divides the samples among the ranks, and ends an update with the loader's last batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from hookcore._data.parts import parts_of
from hookcore._data.random_state import RandomState
from hookcore._data.sources import StreamSource
from hookcore._data.workers import shield
from hookcore.backends.torch._accelerate import _private
from hookcore.engine import Engine

_MODULE = "accelerate.data_loader"
_WORKER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
)


def is_prepared(data: Any) -> bool:
    return _is_a(data, "DataLoaderShard") or _is_a(data, "DataLoaderDispatcher")


def is_for_one_process() -> bool:
    """Under a launcher on CPUs, accelerate divides nothing unless it is given `cpu=True`."""
    from accelerate import PartialState

    return bool(PartialState().num_processes == 1)


def _is_a(thing: Any, name: str) -> bool:
    return any((it.__module__, it.__name__) == (_MODULE, name) for it in type(thing).__mro__)


def unprepared(loader: Any, *, whole: bool) -> Any:
    """The loader inside. If `whole`, without accelerate's division among the ranks, which repeats
    samples to give each as many, and so would change an evaluation's result."""
    base = loader.base_dataloader
    dataset = base.dataset
    if whole and _is_a(base.batch_sampler, "BatchSamplerShard"):
        order = {"batch_sampler": base.batch_sampler.batch_sampler}
    elif whole and _is_a(base.sampler, "BatchSamplerShard"):
        order = {"sampler": base.sampler.batch_sampler, "batch_size": base.batch_size}
    elif whole and _is_a(dataset, "IterableDatasetShard"):
        dataset, order = dataset.dataset, {"batch_size": base.batch_size}
        order["drop_last"] = base.drop_last
    else:
        return base
    return DataLoader(dataset, **order, **{it: getattr(base, it) for it in _WORKER_OPTIONS})


class PreparedSource(StreamSource):
    """The loader reads one batch ahead. So the next batch of a checkpoint was loaded before that
    checkpoint's last step, and a resume must load it with the random state of that moment."""

    kind = "PreparedSource"

    def __init__(self, loader: Any, engine: Engine) -> None:
        base = loader.base_dataloader
        super().__init__(base, engine, training=True, shard=False)
        self._loader, self._random = loader, RandomState(engine.random)
        # accelerate asks a StatefulDataLoader for its state at once, which begins its first pass.
        self._is_primed = is_stateful = hasattr(base, "state_dict")
        self._has_state = False  # that state lacks the workers' draws and the batch read ahead
        self._samplers = parts_of(base, ["batch_sampler", "sampler"])[1:]
        packages = {type(it).__module__.partition(".")[0] for it in self._samplers}
        is_indexed = _is_a(loader, "DataLoaderShard") and not isinstance(
            base.dataset, IterableDataset
        )
        self.exact = is_indexed and packages <= {"torch", "torchdata", "accelerate"}
        self.communicates = _is_a(loader, "DataLoaderDispatcher") or bool(loader.rng_types)
        self._can_skip = self.exact and base.batch_sampler is not None
        self._can_skip &= not (base.num_workers or is_stateful)
        for depth, it in enumerate(self._samplers):
            if not self.exact and hasattr(it, "state_dict") and hasattr(it, "load_state_dict"):
                self._generators.include(f"sampler {depth}", it)
        self._passes = self._skipped = 0
        self._first_iteration: int = loader.iteration
        self._reading = loader
        self._before_read: dict[str, Any] | None = None
        self._to_repeat: dict[str, Any] | None = None

    def length(self) -> int | None:
        return None if super().length() is None else len(self._loader)

    def open(self, epoch: int) -> Iterator[Any]:
        self._passes, self._first_iteration = self._passes + 1, self._loader.iteration
        self._skipped, self._to_repeat = 0, None
        return super().open(epoch)

    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        saved = state or {}
        self._passes = saved.get("passes", epoch + 1)
        self._first_iteration = self._loader.iteration = saved.get("first iteration", epoch)
        self._to_repeat = saved.get("before the last read")
        self._skipped = max(0, position - 2) if self._can_skip else 0
        return super().reopen(epoch, position, state)

    def state(self) -> Any:
        if self._iterator is None:
            return self._loaded
        return super().state() | {
            "passes": self._passes,
            "first iteration": self._first_iteration,
            "iteration": self._loader.iteration,
            "before the last read": self._before_read,
        }

    def load(self, state: Any) -> None:
        super().load(state)
        self._passes = state.get("passes", self._passes)
        self._loader.iteration = state.get("iteration", self._loader.iteration)

    def signature(self) -> dict[str, Any]:
        return {
            "number of samples": len(self._data.dataset) if self.exact else None,
            "batch size": self.batch_size(),
            "sampler": type(self._samplers[-1]).__name__ if self._samplers else None,
            **super().signature(),
        }

    def batch_size(self) -> int | None:
        size, parts = super().batch_size(), (self._loader, self._data.batch_sampler)
        is_split = any(getattr(it, "split_batches", False) for it in parts)
        return size and size // self._engine.ranks.world_size if is_split else size

    def close(self) -> None:
        self._reading.end()  # or accelerate would go on asking it whether the data has ended
        super().close()

    def _start(self) -> Iterator[Any]:
        shield(parts_of(self._data))
        self._reading.end()
        if self._passes > 1:
            self._prepare_a_later_pass()
        elif hasattr(self._data, "state_dict") and not self._is_primed:  # the first, once more
            _private.drop_workers(self._data)
            with self._random.forked():
                self._data.state_dict()
        self._reading, self._is_primed = self._loader, False
        if self._skipped:
            from accelerate import skip_first_batches

            self._loader.set_epoch(self._loader.iteration)  # the copy hides some samplers
            self._reading = skip_first_batches(self._loader, self._skipped)
        self._iterator = batches = self._read(self._reading, self._skipped)
        return batches

    def _prepare_a_later_pass(self) -> None:
        """Have the loader draw alike whether or not it has made the earlier passes itself.

        Persistent workers start anew for that, as their random state cannot be saved.
        """
        generators = self._generators.get()
        if self._is_primed:
            with self._random.forked():
                iter(self._data)
            self._generators.set(generators)
        if self._data.persistent_workers:
            _private.drop_workers(self._data)
            with self._random.forked():
                iter(self._data)
            self._generators.set(generators)

    def _read(self, loader: Any, count: int) -> Iterator[Any]:
        batches = iter(loader)
        while True:
            if self._to_repeat is not None and self._to_repeat["count"] == count:
                self._random.set(self._to_repeat["random"])
                self._generators.set(self._to_repeat["generators"])
            self._before_read = {
                "count": count,
                "random": self._random.get(),
                "generators": self._generators.get(),
            }
            if not (found := list(islice(batches, 1))):
                self._loader.iteration = loader.iteration
                return
            count += 1
            yield found.pop()

    def _replay(self, batches: Iterator[Any], position: int) -> None:
        if self._skipped:
            deque(islice(batches, position - self._skipped), maxlen=0)
        else:
            super()._replay(batches, position)
