"""Keeping an iteration one update, where accelerate accumulates gradients in the user's loop.

That loop has one turn for each batch. Its iteration stays open until the optimizer has stepped, so
no hook counts half an update, and no checkpoint falls inside one.
"""

from __future__ import annotations

from time import perf_counter
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Accumulator
from hookcore._run.run import Run
from hookcore._run.training import Training
from hookcore._state.optimizers import MAIN
from hookcore._state.registry import Part

_PENDING = "accelerator.sync_gradients is False"
_FIX_THE_END = (
    "A checkpoint there would lack their gradients. Give drive a loader from accelerator.prepare, "
    "with sync_with_dataloader left on, or one whose length is a multiple of {}."
)


def accumulation_of(run: Run, training: Training) -> Accumulation | None:
    state = run.state
    step = state.optimizers.steps.get(MAIN)
    accumulator = step and state.engine.accumulator(step, state.data.train)
    return Accumulation(run, training, accumulator) if accumulator else None


class Accumulation:
    def __init__(self, run: Run, training: Training, accumulator: Accumulator) -> None:
        self._state = state = run.state
        self._training, self._feed, self.accumulator = training, state.data.feed, accumulator
        self._is_by_batch = self._feed is not None and self._feed.window == 1
        self._reads = accumulator.batches if self._is_by_batch else 1
        """How often an iteration reads from the feed."""
        self._has_read_all = False
        self._skipped = 0
        for name, thing in accumulator.states().items():
            own = state.engine.stateful(thing) or thing
            state.optimizers.main_rates().follow(own)
            state.registered[name] = Part(own.state_dict, own.load_state_dict)
        if self._reads > 1:
            state.registered["accelerate's updates"] = Part(self._state_dict, self._load_state_dict)
        self.measure()

    def _state_dict(self) -> list[int]:
        return [self.accumulator.batches, self._reads]

    def _load_state_dict(self, saved: list[int]) -> None:
        if saved[0] == self.accumulator.batches:
            self._reads = saved[1]
            self.measure()

    def start(self) -> None:
        if self._state.progress.resume_step:
            self.accumulator.start_afresh()

    def measure(self) -> None:
        if self._feed is not None and (count := self._feed.iters_per_epoch):
            self._state.progress.iters_per_epoch = -(-count // self._reads)

    def next_batches(self) -> list[Any]:
        """The first of an iteration."""
        assert self._feed is not None
        while self._reads > 1 and self._training.is_next_excluded():
            for _ in range(self._reads):
                self._feed.fetch()
            self._state.progress.windows += 1
        return self._training.next_batches()

    def begin_iter(self) -> None:
        self._skipped = self._state.optimizers.main().skipped()
        if self._feed is not None:
            self._announce(len(self._state.phase.batches))

    def more_batches(self) -> list[Any]:
        """For an iteration that `goes_on`."""
        assert self._feed is not None
        state, started = self._state, perf_counter()
        batches = self._feed.fetch()
        state.progress.clock.data_seconds += perf_counter() - started
        if not batches:
            raise ConfigError(
                f"The epoch's data has ended while {_PENDING}, so its last batches have had no "
                f"update. {_FIX_THE_END.format(self.accumulator.batches)}"
            )
        batches = list(map(state.engine.tensors.to_device, batches))
        state.phase.batches += batches
        self._announce(len(batches))
        return batches

    def _announce(self, count: int) -> None:
        assert self._feed is not None
        # A stream is asked only then, since it would read a batch earlier than a plain loop does.
        self._has_read_all |= self.accumulator.has_read_all()
        is_last = self._has_read_all and self._feed.exhausted()
        self._has_read_all &= not is_last
        self.accumulator.expect(count, is_last=is_last)

    def goes_on(self) -> bool:
        """Whether the iteration needs another batch. It raises if that cannot be."""
        accumulator, feed, progress = self.accumulator, self._feed, self._state.progress
        if accumulator.is_complete():
            return False
        if feed is None:
            raise ConfigError(
                f"An iteration is one update, and {_PENDING}, so this one has had none. Pass the "
                "loader to drive as train_data and call next_iter(), or end an iteration only "
                "when sync_gradients is True."
            )
        if not self._is_by_batch:
            raise ConfigError(
                f"{_PENDING} after the iteration's {len(self._state.phase.batches)} batches, so "
                "they have had no update. Leave out BackwardHook's accumulate: accelerate's own "
                "setting is enough."
            )
        count, size = feed.iters_per_epoch or 0, accumulator.batches
        reaches_the_end = progress.max_iters is None or progress.max_iters * size > count
        if count % size and reaches_the_end and not accumulator.ends_with_the_data:
            raise ConfigError(
                f"An epoch of {count} batches would end while {_PENDING}, so its last batches "
                f"would have had no update. {_FIX_THE_END.format(size)}"
            )
        return True

    def end_iter(self) -> bool:
        """True if the update was skipped, and nobody has said so yet."""
        count = len(self._state.phase.batches)
        # A loop may make an update of each batch, in parts or without `accumulate`.
        if count != self._reads and self._is_by_batch and self._feed and not self._feed.exhausted():
            self._reads = count
            self.measure()
        is_noted = self._state.optimizers.main().skipped() > self._skipped
        return self.accumulator.was_skipped() and not is_noted
