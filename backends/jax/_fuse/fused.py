"""The parts of a trainer with `fuse`: a step that queues, and owners that run the queue."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hookcore.backends.jax._fuse.loop import Blending, CannotLoop, Loop, Stacks, State
from hookcore.backends.jax._fuse.queue import BEFORE_UPDATE, AfterQueue, Queue
from hookcore.backends.jax._model.average import JaxAverage
from hookcore.backends.jax._optimizer import OptimizerState
from hookcore.backends.jax._sharding.placement import Placement
from hookcore.backends.jax._step import JaxStep, filled
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.backends.jax._weights import JaxWeights
from hookcore.engine import Row


class FusedWeights(JaxWeights):
    leaves: Any = AfterQueue()

    def __init__(self, model: Any, state: Any, placement: Placement, queue: Queue) -> None:
        self.queue = queue
        self._in_order: list[weakref.ref[FusedAverage]] = []
        super().__init__(model, state, placement)

    def _new_average(self, include_buffers: bool) -> JaxAverage:
        average = FusedAverage(self, self._placement, include_buffers)
        self._in_order = [*map(weakref.ref, self.averages()), weakref.ref(average)]
        return average

    def averages(self) -> list[FusedAverage]:
        return [average for it in self._in_order if (average := it()) is not None]


class FusedAverage(JaxAverage):
    _averages: Any = AfterQueue()

    def __init__(self, weights: FusedWeights, placement: Placement, include_buffers: bool) -> None:
        self.queue, self._model, self.loads = weights.queue, weights, 0
        super().__init__(weights, placement, include_buffers)

    def update(self, decay: float) -> None:
        waiting = self.queue.waiting
        if waiting is None or not waiting.blend_later(self, decay):
            super().update(decay)

    def load(self, values: Mapping[str, Any]) -> None:
        self.loads += 1
        super().load(values)

    def blending(self) -> Blending | None:
        """None if the model has changed, and `update` has yet to catch up with that."""
        live, own = self._model.tensors(), self._averages
        if not self._is_current(live):
            flags = self._model.trainable()
            needed = [name for name in live if name in own or flags.get(name, True)]
            if not all(name in own and own[name].shape == live[name].shape for name in needed):
                return None
            self._catch_up()  # which has no average to start
        return Blending(
            tuple(map(self._model.structure.index.__getitem__, self._averages)), self._blends
        )

    @property
    def arrays(self) -> list[Any]:
        return list(self._averages.values())

    @arrays.setter
    def arrays(self, arrays: list[Any]) -> None:
        self._averages = dict(zip(self._averages, arrays, strict=True))


class FusedOptimizerState(OptimizerState):
    leaves: Any = AfterQueue()

    def __init__(self, queue: Queue, *arguments: Any) -> None:
        self.queue = queue
        super().__init__(*arguments)


class Table:
    """The metrics of one call. A `Row` stands for its numbers by this and an index."""

    __slots__ = ("on_device",)
    on_device: Any


class FusedTensors(JaxTensors):
    def __init__(self, placement: Placement, queue: Queue) -> None:
        super().__init__(placement)
        self._queue = queue

    def read(self, rows: Sequence[Any]) -> list[list[float]]:
        tables = list({row[0]: None for row in rows if type(row) is tuple})
        if tables:
            self._queue.run()
        others = [row for row in rows if type(row) is not tuple]
        found = iter(super().read([*(it.on_device for it in tables), *others]))
        numbers: dict[Table, Any] = {table: next(found) for table in tables}
        return [numbers[row[0]][row[1]] if type(row) is tuple else next(found) for row in rows]

    def send_ahead(self, batch: Any) -> Any:
        return batch  # the queue sends them all at once


class _Call:
    """The iterations that have been queued for one call of a loop."""

    def __init__(
        self, step: FusedStep, loop: Loop, averages: list[FusedAverage], fits: Any, first: list[Any]
    ) -> None:
        self._step, self.loop, self.averages, self.fits = step, loop, averages, fits
        self.inputs = Stacks(first, loop.types, loop.size)
        self.table = Table()
        self.shares, self._blended_at = loop.no_shares.copy(), dict.fromkeys(averages, 0)

    def blend_later(self, average: Any, decay: float) -> bool:
        count = self.inputs.count
        if self._blended_at.get(average, count) == count:
            return False
        self._blended_at[average] = count
        self.shares[count, self.averages.index(average)] = 1 - decay
        return True

    def is_full(self) -> bool:
        return self.inputs.count == self.loop.size

    def run(self) -> int:
        count, self.inputs.count = self.inputs.count, 0
        if count:
            self.table.on_device = self._step.make_call(self, self.inputs.arrays(), count)
        return count


class FusedStep(JaxStep):
    is_fused = True
    _counters: Any = AfterQueue()
    _weights: FusedWeights

    def __init__(self, queue: Queue, *arguments: Any, scales_loss: bool) -> None:
        self.queue = queue
        self._call: _Call | None = None
        self._running: Any = None
        self._last_loop: Loop | str | None = None
        self._last_situation: Any = None
        super().__init__(*arguments, scales_loss=scales_loss)

    def run(self, batches: list[Any]) -> Collection[Row]:
        queue, weights = self.queue, self._weights
        if self._loss is not None and self._loss.watch.names:
            self._drop_stale_programs()
        if weights.has_news(self._revision):
            queue.run("the loss function or the model had changed")
            self._catch_up()
        if not self._windows.passes_as_is or len(batches) > 1 or self.part_size:
            self._prepare(batches)
            if len(self._window.groups) > 1:
                self._alone("the batches of one update had several shapes")
                self._backward()
                return self.apply(skip=False)
            [batches] = self._window.groups
        inputs = (batches, self._rates, self._values.packed)
        leaves, tree = jax.tree_util.tree_flatten(inputs)
        fits = (
            tree,
            [(it.shape, it.dtype) if type(it) is np.ndarray else _kind(it) for it in leaves],
        )
        call = self._call
        # A full queue has waited until now for the averages of its last iteration.
        if call is None or queue.waiting is not call or fits != call.fits or call.is_full():
            queue.run("a batch had another shape")
            if (call := self._begin(inputs, fits, leaves)) is None:
                return self._run_at_once(batches)
        at = call.inputs.count
        call.inputs.add(leaves)
        self._rows = rows = ((call.loop.layout, (call.table, at)),)
        return rows

    def _alone(self, why: str) -> None:
        self.queue.run(why)
        self.queue.count(why)

    def backward(self, batches: list[Any]) -> None:
        self._alone(BEFORE_UPDATE)
        super().backward(batches)

    def _arrays(self, averages: list[FusedAverage]) -> tuple[State, list[Any]]:
        leaves, fixed = self._program.divide(self._weights.leaves)
        own = [it.arrays for it in averages]
        return State(leaves, self._state.leaves, self._counters, own), fixed

    def _begin(self, inputs: Any, fits: Any, leaves: list[Any]) -> _Call | None:
        """None if this iteration cannot be part of a loop."""
        config: Any = jax.config
        if config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs:
            self._alone("JAX is set up for debugging")
            return None
        averages, loop = self._weights.averages(), self._last_loop
        situation = (fits, [it.loads for it in averages])
        if loop is None or situation != self._last_situation:
            found = {it: blending for it in averages if (blending := it.blending())}
            loop = self._loop_for(inputs, found)
            is_lasting = len(found) == len(averages) and isinstance(loop, Loop)
            self._last_loop = loop if is_lasting else None
            self._last_situation, averages = situation, list(found)
        if isinstance(loop, str):
            self._alone(loop)
            return None
        self._call = self.queue.waiting = _Call(self, loop, averages, fits, leaves)
        self._state.is_used = True
        return self._call

    def _catch_up(self, gradients: Collection[str] | None = None) -> None:
        self._last_loop = None
        super()._catch_up(gradients)

    def _loop_for(self, inputs: Any, found: dict[FusedAverage, Blending]) -> Loop | str:
        """Or why there can be none."""
        averages, blendings = list(found), list(found.values())
        state, fixed = self._arrays(averages)
        arrays = tuple((it.shape, it.dtype, it.sharding) for it in jax.tree.leaves((state, fixed)))
        types = tuple(map(jax.typeof, jax.tree.leaves(inputs)))
        key = (jax.tree.structure(inputs), types, arrays, *blendings)
        loops = self._program.loops
        if (loop := loops.get(key)) is None:
            self._tracing, is_on_mesh = inputs[0], self._where.mesh is not None
            parts = (self._program, state, fixed, inputs, blendings, self.queue.size)
            try:
                loop = Loop(*parts, is_on_mesh=is_on_mesh)
            except CannotLoop as reason:
                loop = str(reason)
            loops[key] = loop
        return loop

    def make_call(self, call: _Call, stacks: list[Any], count: int) -> Any:
        """Return the iterations' metrics."""
        if self._running is not None:  # or the host could run far ahead, with all those batches
            self._running, running = None, self._running
            running.block_until_ready()
        weights, self._call = self._weights, None
        state, fixed = self._arrays(call.averages)
        state, self._running, self._outputs = call.loop.call(
            state, fixed, stacks, call.shares, np.int32(count)
        )
        weights.leaves = filled(state.leaves, weights.leaves)
        self._state.leaves, self._counters = state.optimizer, state.counters
        for average, arrays in zip(call.averages, state.averages, strict=True):
            average.arrays = arrays
        return self._running

    def _numbers(self, numbers: Any) -> Any:
        return numbers[0].on_device[numbers[1]] if type(numbers) is tuple else numbers

    def outputs(self) -> dict[str, Any]:
        self.queue.run()
        return super().outputs()

    def window_outputs(self) -> list[dict[str, Any]]:
        self.queue.run()
        return super().window_outputs()


def _kind(leaf: Any) -> Any:
    kind = jax.typeof(leaf)
    return (kind.shape, kind.dtype, True) if kind.weak_type else (kind.shape, kind.dtype)
