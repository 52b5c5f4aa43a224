"""An update, repeated over stacked inputs in one compiled call.

The count is an argument and the stacks have a fixed size, so it compiles once, and an iteration
has the same bits wherever it falls in a call. A `scan` for each length would have neither.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from hookcore.backends.jax._compiled.program import Counters, Leaves, Program
from hookcore.backends.jax._model.average import blend

MOST_BYTES = 128 * 2**20
"""A queue is made shorter if its batches would take more."""

_ALIGNMENT = 64  # XLA's CPU client uses such an array where it lies


class State(NamedTuple):
    """What the loop carries. All of it is donated."""

    leaves: Leaves
    optimizer: Leaves
    counters: Counters
    averages: list[Leaves]


class Blending(NamedTuple):
    """For each tensor of one average: its place in the model's leaves, and if it is blended."""

    places: tuple[int, ...]
    blends: tuple[bool, ...]


class CannotLoop(Exception):
    """Its message goes into `describe`."""


@jax.jit
def _stack(arrays: list[Any]) -> Any:
    return jnp.stack(arrays)


class Stacks:
    """The inputs of one call, with a row for each iteration. Rows beyond `count` are never read.

    What is on the host is written into its row at once, since a loader or a hook may write into
    its arrays again. That is its only copy.
    """

    def __init__(self, first: Sequence[Any], types: Sequence[Any], size: int) -> None:
        self._size, self.count = size, 0
        self._columns: list[Any] = [
            {} if isinstance(leaf, jax.Array) else _rows(like, size)
            for leaf, like in zip(first, types, strict=True)
        ]

    def add(self, leaves: Sequence[Any]) -> None:
        at = self.count
        for column, leaf in zip(self._columns, leaves, strict=False):
            is_kept = type(column) is dict and not isinstance(leaf, jax.Array)
            column[at] = np.array(leaf) if is_kept else leaf
        self.count = at + 1

    def arrays(self) -> list[Any]:
        return [
            self._stacked(list(it.values())) if type(it) is dict else it for it in self._columns
        ]

    def _stacked(self, rows: list[Any]) -> Any:
        with jax.core.eval_context():  # a hook may want its result in the middle of a trace
            return _stack([*rows, *[rows[-1]] * (self._size - len(rows))])


def _rows(like: Any, size: int) -> Any:
    length = size * like.size * like.dtype.itemsize
    # New each time, since the device may still be reading the last.
    memory = np.empty(length + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + length].view(like.dtype).reshape(size, *like.shape)


class Loop:
    """Compiled ahead of its calls. So an error in tracing comes in the iteration that causes it,
    and nothing depends on the settings of JAX under which a hook asks for a result."""

    def __init__(
        self,
        program: Program,
        state: State,
        fixed: Leaves,
        inputs: Any,
        blendings: list[Blending],
        size: int,
        *,
        is_on_mesh: bool,
    ) -> None:
        """`inputs` are one iteration's batches, rates and values."""
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(inputs)
        self.types = [jax.typeof(it) for it in leaves]
        each = sum(math.prod(it.shape) * it.dtype.itemsize for it in self.types)
        self.size = max(2, min(size, MOST_BYTES // max(each, 1)))
        self._program, self._blendings = program, blendings
        self.no_shares = np.full((self.size + 1, len(blendings)), np.nan, jnp.result_type(float))
        """For each average, the share to blend in after so many iterations. NaN is for none."""
        self._update = jax.jit(program.pure_update)  # whose trace the loop's body finds again
        stacks = [
            jax.ShapeDtypeStruct(
                (self.size, *kind.shape),
                kind.dtype,
                weak_type=kind.weak_type,
                sharding=_stack([leaf] * self.size).sharding
                if is_on_mesh and isinstance(leaf, jax.Array)
                else None,
            )
            for leaf, kind in zip(leaves, self.types, strict=True)
        ]
        shardings = jax.tree.map(lambda it: it.sharding, state) if is_on_mesh else None
        loop = program.jit(self._loop, donate_argnums=0, out_shardings=(shardings, None, None))
        self.call: Callable[..., Any] = loop.lower(
            state, fixed, stacks, self.no_shares, np.int32(0)
        ).compile()

    def _loop(self, state: State, fixed: Leaves, stacks: Leaves, shares: Any, count: Any) -> Any:
        def arguments(at: Any, state: State) -> tuple[Any, ...]:
            rows = [jax.lax.dynamic_index_in_dim(it, at, keepdims=False) for it in stacks]
            return (
                state.leaves,
                fixed,
                state.optimizer,
                state.counters,
                *self._tree.unflatten(rows),
            )

        def iterate(at: Any, carry: tuple[State, Any, Any]) -> tuple[State, Any, Any]:
            state, table, _ = carry
            # Before the next update rather than after its own, where the compiler would merge
            # the two, and round otherwise than in a blend by itself.
            averages = self._blended(state, fixed, shares[at])
            leaves, optimizer, counters, rows, outputs = self._update(*arguments(at, state))
            table = jax.lax.dynamic_update_index_in_dim(table, rows[self.layout], at, 0)
            return State(leaves, optimizer, counters, averages), table, outputs

        traced = self._update.trace(*arguments(0, state))
        *after, rows, outputs = traced.out_info
        if _calls_back(traced.jaxpr.jaxpr):
            raise CannotLoop("the update calls back to Python, which must not be put off")
        if _kinds(after) != _kinds(list(state[:3])):
            raise CannotLoop("the update changes the shape or the type of an array")
        [(self.layout, numbers)] = rows.items()
        table = jnp.zeros((self.size, *numbers.shape), numbers.dtype)
        outputs = jax.tree.map(jnp.zeros_like, outputs)
        state, table, outputs = jax.lax.fori_loop(0, count, iterate, (state, table, outputs))
        return state._replace(averages=self._blended(state, fixed, shares[count])), table, outputs

    def _blended(self, state: State, fixed: Leaves, shares: Any) -> list[Leaves]:
        leaves, averages = self._program.whole(state.leaves, fixed), []
        for old, (places, blends), share in zip(
            state.averages, self._blendings, shares, strict=True
        ):
            new = blend(old, [leaves[at] for at in places], share, blends)
            averages.append([jnp.where(jnp.isnan(share), *it) for it in zip(old, new, strict=True)])
        return averages


def _kinds(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(it.shape, it.dtype) for it in leaves]


def _calls_back(jaxpr: Jaxpr) -> bool:
    """Such as `jax.debug.print`, or a check that raises."""
    return bool(jaxpr.effects) or any(
        "callback" in it.primitive.name or any(map(_calls_back, jaxprs_in_params(it.params)))
        for it in jaxpr.eqns
    )
