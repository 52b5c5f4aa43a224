"""Reading an epoch's batches ahead on a thread, while the position stays that of training."""

from __future__ import annotations

import copy
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from hookcore._contracts.errors import warn
from hookcore._contracts.protocols import Engine, Source
from hookcore._data.batches import map_batch
from hookcore._data.draws import Draws
from hookcore._data.random_state import RandomState, this_thread

_PATIENCE_SECONDS = 10.0


class _Read(NamedTuple):
    batch: Any
    state: Any
    """The source's, just after this read."""
    error: BaseException | None = None
    """What the read has raised; `StopIteration` at the end."""


class _Stopped(BaseException):
    """Ends a read that waits for a turn which will not come."""


class Prefetcher:
    """An iterator over `batches`. Errors come in the place of the batch that has caused them."""

    def __init__(
        self, batches: Iterator[Any], source: Source, engine: Engine, draws: Draws, depth: int
    ) -> None:
        self._batches, self._source, self._draws, self._depth = batches, source, draws, depth
        self._tensors, self._random = engine.tensors, RandomState(engine.random)
        self._changed = threading.Condition()
        self._ready: deque[_Read] = deque()
        self._thread: threading.Thread | None = None
        self._taken: _Read | None = None
        self._random_before_turn: dict[str, Any] | None = None
        self._is_wanted = self._is_stopped = self._is_over = self._was_given_up = False

    def state(self) -> Any:
        """The source's state as it would be if nothing had been read ahead."""
        return self._source.state() if self._taken is None else self._taken.state

    def read_ahead(self, depth: int) -> None:
        """With 0, reading pauses until a batch is asked for. What has been read is kept."""
        with self._changed:
            self._depth = depth
            self._draws.pause()
            self._changed.notify_all()

    # On the training thread

    def __iter__(self) -> Prefetcher:
        return self

    def __next__(self) -> Any:
        if self._taken is None:
            self._taken = _Read(None, copy.deepcopy(self._source.state()))
            self._draws.pause()
        with self._changed:
            if not self._ready:
                if self._is_over:
                    raise StopIteration
                self._wait()
            if self._depth and self._draws.refusal:  # at once, before batches that may be wrong
                raise self._draws.refusal
            read = self._ready.popleft()
            if read.error is None or isinstance(read.error, StopIteration):
                self._taken = read
            else:  # a one-shot iterator may go on in the next call of `fit`
                self._is_over, self._depth = False, 0
            self._changed.notify_all()
        if read.error is not None:
            raise read.error
        return read.batch

    def _wait(self) -> None:
        self._is_wanted, self._was_given_up = True, False
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._read_on, name="hookcore-prefetch", daemon=True
            )
            self._thread.start()
        self._changed.notify_all()
        try:
            self._changed.wait_for(lambda: not self._is_wanted)
        except BaseException:  # a signal has ended the wait for a read that stalls
            self._is_wanted, self._was_given_up = False, True
            if self._random_before_turn is not None:
                self._random.set(self._random_before_turn)
            raise

    def stop(self) -> None:
        """Wait for a read that is under way, since the source may now be sent elsewhere."""
        with self._changed:
            self._is_stopped, thread = True, self._thread
            self._changed.notify_all()
        if thread is not None and not self._was_given_up:
            thread.join(_PATIENCE_SECONDS)
            if thread.is_alive():
                warn(
                    f"A batch that prefetch asked for has not come in {_PATIENCE_SECONDS:.0f} "
                    "seconds. Its read continues, and may disturb the next use of the loader."
                )

    # On the reading thread

    def _read_on(self) -> None:
        this_thread.before_fork = self._await_turn
        while self._may_read():
            was_watched = self._is_wanted
            read = self._read()
            with self._changed:
                self._ready.append(read)
                self._is_over, self._random_before_turn = read.error is not None, None
                if self._is_over or not (was_watched and self._depth and self._draws.is_unseen):
                    self._is_wanted = False
                self._changed.notify_all()

    def _may_read(self) -> bool:
        def is_due() -> bool:
            has_room = len(self._ready) < self._depth and not self._draws.must_watch
            return self._is_stopped or self._is_wanted or has_room or not self._depth

        with self._changed:
            self._changed.wait_for(lambda: self._is_over or is_due())
            if self._is_over or self._is_stopped or not (self._depth or self._is_wanted):
                self._thread = None
            return self._thread is not None

    def _read(self) -> _Read:
        was_watched, end = self._is_wanted, None
        try:
            self._draws.before_read()
            try:
                batch = next(self._batches)
            except StopIteration as error:
                batch, end = None, error
            self._draws.after_read(was_watched=was_watched and not self._was_given_up)
            state = copy.deepcopy(self._source.state())
            if end is None:
                batch = self._tensors.send_ahead(map_batch(self._own, batch))
        except BaseException as error:
            return _Read(None, None, error)
        return _Read(batch, state, end)

    def _own(self, leaf: Any) -> Any:
        """A loader may write its next batch into the same memory, on the host or on the device."""
        import numpy as np

        if isinstance(leaf, np.ndarray):
            return leaf.copy(order="K")
        can_clone = hasattr(type(leaf), "dtype") and hasattr(type(leaf), "clone")
        return leaf.clone() if can_clone else leaf

    def _await_turn(self) -> None:
        """A sampler is about to borrow the global generators, which training must not see."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_wanted or self._is_stopped)
            if self._is_stopped:
                raise _Stopped
            self._random_before_turn = self._random_before_turn or self._random.get()
