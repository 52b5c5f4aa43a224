"""A window of batches as the arguments of compiled calls, on one process or on all."""

from __future__ import annotations

import zlib
from itertools import chain, repeat
from typing import Any, NamedTuple

import jax
import numpy as np

from hookcore._contracts.protocols import own_count, repeated_in
from hookcore._data.micro_batches import Parts
from hookcore.backends.jax._compiled.batches import (
    is_traceable,
    mapped,
    size_of,
    traceable,
    unboxed,
)
from hookcore.backends.jax._sharding.placement import Placement

Owners = list[int | None]
"""For each batch, the rank whose samples it holds; None if it holds those of all."""


class Window(NamedTuple):
    groups: list[list[Any]]
    """The fewest calls of `jit` that the batches' shapes allow."""
    owners: Owners
    texts: list[list[Any]]
    """For each of this process's batches, what `jit` cannot take."""
    parts: Parts | None = None
    """With `micro_batch`. All else here is then about the parts."""


def shapes_of(batch: Any) -> Any:
    leaves, tree = jax.tree.flatten(batch)
    return tree, [(getattr(it, "shape", ()), getattr(it, "dtype", type(it))) for it in leaves]


class Windows:
    def __init__(self, where: Placement) -> None:
        self._where = where
        self.passes_as_is: bool | None = None
        """Whether `jit` can take the batches as they come. None until some have been seen."""

    def prepare(self, batches: list[Any], most: int | None = None) -> Window:
        """`most` is the size of a part."""
        if most is None:
            return self._prepare(batches)
        parts = Parts(batches, most)
        return self._prepare(parts)._replace(parts=parts)

    def _prepare(self, batches: list[Any]) -> Window:
        where = self._where
        if self.passes_as_is is None:
            self.passes_as_is = where.is_implicit and all(map(is_traceable, batches))
        # Rank 0 alone counts a batch that all ranks have.
        own = own_count(batches) - len(repeated_in(batches)) * (where.ranks.rank > 0)
        owners: Owners = [None] * len(batches)
        texts: list[list[Any]] = [[] for _ in batches]
        if not self.passes_as_is:
            batches = list(map(traceable, batches, texts))
        if where.ranks.world_size > 1:
            batches, owners = self._global(batches, own)
        elif not where.is_implicit:
            batches = [mapped(where.local_batch_leaf, batch) for batch in batches]
        shapes = [shapes_of(batch) for batch in batches] if len(batches) > 1 else []
        if all(it == shapes[0] for it in shapes):
            return Window([list(batches)], owners, texts)
        # One call for each batch, rather than a compilation for each combination of shapes.
        return Window([[batch] for batch in batches], owners, texts)

    def _global(self, batches: list[Any], own: int) -> tuple[list[Any], Owners]:
        """The batches of all processes, as arrays that span them. This one's first `own` count."""
        where, ranks = self._where, self._where.ranks
        leaves = jax.tree.leaves(batches)
        if not all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
            return batches, [None] * len(batches)  # the loader has made them so
        can_join = own == len(batches) and all(
            where.can_join(size := size_of(batch))
            and all(np.shape(leaf)[:1] == (size,) for leaf in jax.tree.leaves(batch))
            and size_of(mapped(_doubled, batch)) == 2 * size  # not a list of samples, say
            for batch in batches
        )
        digest = zlib.crc32(repr([shapes_of(batch) for batch in batches]).encode())
        largest, negated_smallest, cannot = ranks.maximum([digest, -digest, not can_join])
        if largest == -negated_smallest and not cannot:
            return [mapped(where.joined_leaf, batch) for batch in batches], [None] * len(batches)
        # Unequal batches, as at an epoch's end, cannot be parts of one array. All processes
        # then take each of them in turn, which gives the same weighted mean.
        everyone = ranks.all_gather([mapped(np.asarray, batch) for batch in batches[:own]])
        return (
            [mapped(where.shared_leaf, it) for theirs in everyone for it in theirs],
            [rank for rank, theirs in enumerate(everyone) for _ in theirs],
        )

    def own_outputs(self, outputs: list[dict[str, Any]], window: Window) -> list[dict[str, Any]]:
        """This process's share of each batch's outputs, of which every process has all."""
        where = self._where
        if where.ranks.world_size > 1:
            outputs = [
                mapped(where.own_rows if owner is None else where.local_copy, it)
                for it, owner in zip(outputs, window.owners, strict=True)
                if owner in (None, where.ranks.rank)
            ]
        return list(map(unboxed, outputs, chain(window.texts, repeat(()))))

    def last_outputs(self, outputs: dict[str, Any], window: Window) -> Any:
        is_own = window.owners[-1] in (None, self._where.ranks.rank)
        return unboxed(outputs, window.texts[-1] if is_own else ())


def _doubled(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct((2 * len(leaf), *leaf.shape[1:]), leaf.dtype)
