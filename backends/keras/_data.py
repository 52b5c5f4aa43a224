"""Reading a call's data as Keras does, and going back to a place in it."""

from __future__ import annotations

import copy
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from hookcore import UnsupportedError
from hookcore._contracts.errors import warn
from hookcore._data.batches import fingerprint
from hookcore._data.checksums import checksum_of
from hookcore._data.generators import Generators
from hookcore._data.parts import parts_of
from hookcore._data.random_state import RandomState
from hookcore._data.sources import Unread
from hookcore.backends.keras import _private
from hookcore.engine import Engine, Source

_log = logging.getLogger("hookcore")

_OWN = "its own state"


def _has_epoch_methods(dataset: Any) -> bool:
    return isinstance(dataset, keras.utils.PyDataset) and any(
        getattr(type(dataset), it) is not getattr(keras.utils.PyDataset, it)
        for it in ("on_epoch_begin", "on_epoch_end")
    )


class KerasData:
    """`trainer.train_data` and `trainer.val_data` in Keras. `given` is the dataset or loader that
    the call was given, or else its arrays."""

    def __init__(self, iterator: Any, first_epoch: int = 0) -> None:
        """It makes Keras' `EpochIterator` give single batches, as many as it would have."""
        self.iterator, self.adapter, self.first_epoch = iterator, iterator.data_adapter, first_epoch
        self.together = together = iterator.steps_per_execution
        iterator.steps_per_execution = 1
        if iterator.steps_per_epoch:
            iterator.steps_per_epoch = -(-iterator.steps_per_epoch // together) * together
        self.is_in_training = False
        # The run's identity finds the samples under these two names. A dataset that rearranges
        # them between epochs has done so once already.
        dataset, arrays = _private.dataset_of(self.adapter), _private.arrays_of(self.adapter)
        self._source = None if _has_epoch_methods(dataset) else dataset
        self.arrays = dict(enumerate(keras.tree.flatten(arrays))) if arrays is not None else {}

    @property
    def given(self) -> Any:
        dataset = _private.dataset_of(self.adapter)
        return _private.arrays_of(self.adapter) if dataset is None else dataset

    @property
    def length(self) -> int | None:
        known = filter(None, (self.iterator.steps_per_epoch, self.adapter.num_batches))
        return min(known, default=None)

    def __iter__(self) -> Iterator[Any]:
        """For a pass: one epoch from the start, without the calls that Keras' loop makes."""
        if self.is_in_training and _private.is_shared(self.adapter):
            raise UnsupportedError(
                "A hook wants to read the training data by itself, and would take batches away "
                "from Keras' generator or workers. Give the hook data of its own."
            )
        try:
            yield from itertools.islice(_private.batches_of(self.iterator), self.length)
        finally:
            _private.leave_epoch(self.adapter)


class _Rearranged:
    """What `on_epoch_begin` and `on_epoch_end` of a `PyDataset` change, such as its order; or
    else its `state_dict`."""

    def __init__(self, dataset: Any, engine: Engine) -> None:
        has_state = isinstance(dataset, keras.utils.PyDataset) and hasattr(dataset, "state_dict")
        self._stateful = dataset if has_state and hasattr(dataset, "load_state_dict") else None
        is_watched = self._stateful is None and _has_epoch_methods(dataset)
        self._held = vars(dataset) if is_watched else {}
        self._tensors = engine.tensors
        # Keras has called on_epoch_end before any callback could watch.
        self._names = {name for name, it in self._held.items() if _is_an_order(it)}

    def watch(self, call: Callable[[], None]) -> None:
        before = self._checksums()
        call()
        self._names |= {k for k, it in self._checksums().items() if before.get(k) != it}

    def _checksums(self) -> dict[str, Any]:
        held = {k: _as_plain(it) for k, it in self._held.items() if k not in self._names}
        return {
            name: repr(it) if np.isscalar(it) else checksum_of(it, self._tensors)
            for name, it in held.items()
            if _is_plain(it)
        }

    def get(self) -> dict[str, Any]:
        if self._stateful is not None:
            return {_OWN: copy.deepcopy(self._stateful.state_dict())}
        held = {it: _as_plain(self._held[it]) for it in self._names if it in self._held}
        return {name: copy.deepcopy(it) for name, it in held.items() if _is_plain(it)}

    def set(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        if (own := state.pop(_OWN, None)) is not None and self._stateful is not None:
            self._stateful.load_state_dict(own)
        self._names |= state.keys()
        self._held.update({name: _like(self._held.get(name), it) for name, it in state.items()})


def _is_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "iloc")


def _is_of_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "O"


def _as_plain(value: Any) -> Any:
    if _is_pandas(value):
        columns = value.to_dict("list") if value.ndim == 2 else value.tolist()
        return {"data": columns, "index": value.index.tolist()}
    return value.tolist() if _is_of_objects(value) else value


def _like(present: Any, saved: Any) -> Any:
    if _is_pandas(present):
        return type(present)(**saved).astype(present.dtypes)
    return np.array(saved, object) if _is_of_objects(present) else saved


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O"
    return is_array or isinstance(value, int | float | str | bytes | Path | None)


def _is_an_order(value: Any) -> bool:
    is_list = isinstance(value, list) and all(isinstance(it, int | np.integer) for it in value)
    is_vector = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
    return (is_list or is_vector) and np.array_equal(np.sort(value), np.arange(len(value)))


class Epochs(Source):
    """Makes the calls of Keras' `EpochIterator`, in its order, so that all draws are the same.

    A *reading* is one iterator over the data. With `steps_per_epoch` it lasts several epochs.
    """

    kind = "Keras"

    def __init__(self, data: KerasData, engine: Engine) -> None:
        self._data, self._engine, self._adapter = data, engine, data.adapter
        self._steps, dataset = data.iterator.steps_per_epoch, _private.dataset_of(data.adapter)
        self._random, self._rearranged = RandomState(engine.random), _Rearranged(dataset, engine)
        self._generators = Generators([] if dataset is None else parts_of(dataset), engine)
        self._first_order = _private.order_of(self._adapter)
        self.may_draw = not data.arrays
        is_counted = data.arrays or isinstance(dataset, keras.utils.PyDataset)
        self.exact = bool(is_counted and self._adapter.num_batches and not self._steps)
        self._batches: Iterator[Any] | None = None
        self._taken, self._reading, self._at_start = 0, {}, {}  # type: ignore[var-annotated]
        self._loaded: Any = None
        self._has_ended, data.is_in_training = False, True
        _private.leave_epoch(self._adapter)

    def length(self) -> int | None:
        return self._data.length

    def signature(self) -> dict[str, Any]:
        shuffle = _private.is_shuffled(self._adapter)
        return {"batch size": self._adapter.batch_size, "sampler": f"shuffle={shuffle}"}

    def checksums(self) -> dict[str, str]:
        return Unread(self._data, self._engine).checksums()

    def close(self) -> None:
        self._batches = None
        _private.leave_epoch(self._adapter)

    # Reading

    def open(self, epoch: int) -> Iterator[Any]:
        saved, self._loaded = self._loaded, None
        if epoch == self._data.first_epoch:  # there Keras starts afresh
            self.close()
            _private.set_order(self._adapter, self._first_order)
        elif saved:
            _private.leave_epoch(self._adapter)
            self._rearranged.set(saved["dataset"])
            with self._random.forked():
                self._read_again(saved["reading"] if self._steps else {}, saved["taken"])
            self._generators.set(saved["generators"])
            _private.set_order(self._adapter, saved["order"])
        self._begin_epoch()
        if self._batches is None or not self._steps:
            self._start_reading()
        self._at_start["taken"] = self._taken
        return self._rest_of_epoch(0)

    def _begin_epoch(self) -> None:
        self._at_start = {"dataset": self._rearranged.get(), "generators": self._generators.get()}
        self._has_ended = False
        self._at_start["order"] = _private.order_of(self._adapter)
        self._rearranged.watch(self._adapter.on_epoch_begin)

    def _moment(self) -> dict[str, Any]:
        """All that the next draw of an order can depend on."""
        order, generators = _private.order_of(self._adapter), self._generators.get()
        return {"order": order, "generators": generators, "random": self._random.get()}

    def _start_reading(self) -> Iterator[Any]:
        self._reading, self._taken = {"made": self._moment()}, 0
        self._batches = _private.batches_of(self._data.iterator)
        return self._batches

    def _rest_of_epoch(self, position: int) -> Iterator[Any]:
        total, batches = self._adapter.num_batches, self._batches
        assert batches is not None
        for _ in range(position, self._steps) if self._steps else itertools.count():
            if total and self._taken >= total:
                break
            if not self._taken:
                self._reading["begun"] = self._moment()
            if (batch := next(batches, None)) is None:
                self._batches, self._reading, self._taken, total = None, {}, 0, None
                break
            if not self._taken:
                self._reading["first batch"] = fingerprint(batch, self._engine.tensors)
            self._taken += 1
            yield batch
        if total and self._taken >= total:
            if total % self._data.together and keras.backend.backend() == "torch":
                self._rearranged.watch(self._adapter.on_epoch_end)  # Keras ends such an epoch twice
            self._start_reading()
        self._rearranged.watch(self._adapter.on_epoch_end)
        self._has_ended = True

    # Going back

    def state(self) -> Any:
        if self._loaded is not None or not self._at_start:
            return self._loaded
        return {
            "at start": self._at_start,
            "reading": dict(self._reading),
            "taken": self._taken,
            "order": _private.order_of(self._adapter),
            "generators": self._generators.get(),
            "dataset": self._rearranged.get() if self._has_ended else {},
        }

    def load(self, state: Any) -> None:
        self._loaded = state
        self._generators.set(state["generators"])

    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        self._loaded = self.random_after_first = None
        if not state:  # the checkpoint's data was of another kind
            self.close()
            return itertools.islice(self.open(epoch), position, None)
        at_start = state["at start"]
        _private.leave_epoch(self._adapter)
        self._rearranged.set(at_start["dataset"])
        self._generators.set(at_start["generators"])
        _private.set_order(self._adapter, at_start["order"])
        self._begin_epoch()
        self._at_start = at_start
        self._read_again(state["reading"], at_start["taken"] + position)
        _private.set_order(self._adapter, at_start["order"])
        self._generators.set(state["generators"])
        return self._rest_of_epoch(position)

    def _read_again(self, reading: dict[str, Any], taken: int) -> None:
        """Start `reading` once more, and take so many batches from it."""
        is_generator = _private.is_generator(self._adapter)
        if is_generator and self._batches is not None:
            if taken < self._taken:
                raise UnsupportedError(
                    "The run must go back in its data, and a generator cannot. Use a PyDataset."
                )
            deque(itertools.islice(self._batches, taken - self._taken), maxlen=0)
            self._taken = taken
            return
        self._batches = None
        if not reading:
            return
        self._go_to(reading["made"])
        batches = self._start_reading()
        self._reading, self._taken = dict(reading), taken
        if not taken or "begun" not in reading:
            return
        if self.may_draw:
            _log.info("Reading %d batches again, to find the position in the data.", taken)
        self._go_to(reading["begun"])
        if fingerprint(next(batches, None), self._engine.tensors) != reading["first batch"]:
            warn(
                "The resumed run will differ from an uninterrupted one: the data does not start "
                "with the batch that it did before."
            )
        elif self.may_draw and not (is_generator or self._steps):
            self.random_after_first = self._random.get()
        deque(itertools.islice(batches, taken - 1), maxlen=0)

    def _go_to(self, moment: dict[str, Any]) -> None:
        _private.set_order(self._adapter, moment["order"])
        self._generators.set(moment["generators"])
        self._random.set(moment["random"])
