"""Plain means of running statistics, whichever library's layers keep them.

A layer's momentum is hidden in the loss function, so it is measured. A running statistic follows
`new = momentum * old + (1 - momentum) * the batch's`, which is checked. Any other buffer follows
its own rule over the batches, as in PyTorch's `update_bn`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from hookcore import UnsupportedError
from hookcore.backends.jax._compiled.forward import Forward
from hookcore.backends.jax._model.buffers import debiasing_counts, power_iteration, sibling
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.backends.jax._weights import JaxWeights

Buffers = dict[int, Any]

_HUGE = 2.0**100
"""A start beside which the batch's share rounds away."""


def plain_means(
    forward: Forward, weights: JaxWeights, tensors: JaxTensors, batches: Iterator[Any]
) -> dict[str, Any]:
    with tensors.where.context(), weights.keeping_buffers():
        if (first := next(batches, None)) is None:
            return {}
        structure, leaves = weights.structure, weights.for_forward_pass()
        names, after = structure.names, partial(forward.changes, first, 0)
        # Measured after a pass, since a layer may treat its first one apart.
        settled = after({})
        now = {
            at: it if it.dtype == bool else tensors.to_numpy(leaves[at])
            for at, it in settled.items()
        }
        counts = debiasing_counts(structure)
        derived = {at: structure.index.get(sibling(names[at], "average")) for at in counts}
        others = {*derived.values(), *map(structure.index.get, power_iteration(structure))}
        momenta, are_independent = _momenta(after, settled, others)
        _check_counts(now, settled, {at: momenta[at] for at in momenta.keys() - counts}, names)
        sums: Buffers = dict.fromkeys(momenta, 0.0)
        for count, batch in enumerate(chain([first], batches), 1):
            # From 0, the batch's share is not rounded.
            start = now | {at: np.zeros_like(now[at]) for at in momenta if are_independent}
            now = forward.changes(batch, count - 1, start)
            for at, momentum in momenta.items():
                sums[at] += (now[at] - momentum * start[at].astype(np.float64)) / (1 - momentum)
    means = {at: it / count for at, it in sums.items()}
    for at in means.keys() & counts.keys():
        if (average := derived[at]) is not None:  # Haiku evaluates with this one
            means[average] = means[at]
        means[at] = means[at] * (1 - momenta[at] ** int(now[counts[at]]))
    return {names[at]: np.array(means.get(at, it), it.dtype) for at, it in now.items()}


def _momenta(
    after: Callable[[Buffers], Buffers], before: Buffers, others: set[int | None]
) -> tuple[dict[int, float], bool]:
    """Those of the running statistics, and whether no one of them depends on another."""
    usual = after(before)
    # A statistic may stand still on one batch, but a frozen layer's must not be set to 0.
    floats = [at for at, it in before.items() if it.dtype.kind == "f" and it.size]
    nudged = after(before | {at: before[at] * 2 + 1 for at in floats})
    moving = [
        at
        for at in set(floats) - others
        if not (np.array_equal(usual[at], before[at]) and (nudged[at] == before[at] * 2 + 1).all())
    ]

    def measured(chosen: Collection[int]) -> dict[int, float]:
        with np.errstate(all="ignore"):
            low, high = (
                after(before | {at: np.full_like(before[at], it) for at in chosen})
                for it in (0, _HUGE)
            )
            # By its shortest spelling, as the layer took 1 - momentum before it was rounded.
            found = {at: float(str((high[at] / _HUGE).max())) for at in chosen}
            return {
                at: it for at, it in found.items() if _follows(before[at], usual[at], low[at], it)
            }

    found = measured(moving)
    for at in set(moving) - found.keys():  # another's start may have spoilt its measure
        found |= measured([at])
    zeroed = after(before | {at: np.zeros_like(before[at]) for at in found})
    return found, all(
        _follows(before[at], usual[at], zeroed[at], found[at])
        if at in found
        else np.array_equal(usual[at], zeroed[at], equal_nan=True)
        for at in moving
    )


def _check_counts(
    before: Buffers, after: Buffers, momenta: dict[int, float], names: list[str]
) -> None:
    """A layer of the user's may divide by `1 - momentum**count`, which a plain mean must not be."""
    counts = {
        sibling(names[at], ""): (names[at], int(it.min()))
        for at, it in before.items()
        if it.dtype.kind in "iu" and it.size == 1 and after[at] == it + 1
    }
    for at, momentum in momenta.items():
        name, count = counts.get(sibling(names[at], ""), ("", 0))
        if name and momentum ** max(count, 0) > 1e-6:
            raise UnsupportedError(
                f"{names[at]} may be corrected by the count {name} beside it, so its plain mean "
                "is unknown. If it is not, keep the count in another part of the state. "
                "SwaHook(max_batches=0) keeps the statistics that training has left."
            )


def _follows(old: Any, new: Any, share: Any, momentum: float) -> bool:
    rounding = 1e-5 * (np.abs(old) + np.abs(new)).max()
    return 0 <= momentum < 1 and bool((np.abs(momentum * old + share - new) <= rounding).all())
