"""Plain means of running statistics, whichever library's layers keep them.

A layer's momentum is hidden in the loss function, so it is measured. A running statistic follows
`new = momentum * old + (1 - momentum) * the batch's`, and nothing else depends on it in training.
A pass that starts it at 0 therefore leaves `(1 - momentum) * the batch's`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from hookcore.backends.jax._forward import Forward
from hookcore.backends.jax._tensors import JaxTensors
from hookcore.backends.jax._weights import JaxWeights
from hookcore.checks import abridge, warn

Buffers = dict[int, Any]

_HUGE = 2.0**100
"""A start beside which the batch's share rounds away."""


def plain_means(
    forward: Forward, weights: JaxWeights, tensors: JaxTensors, batches: Iterator[Any]
) -> dict[str, Any]:
    with tensors.where.context(), weights.keeping_buffers():
        if (first := next(batches, None)) is None:
            return {}
        names, leaves = weights.structure.names, weights.for_forward_pass()
        before = {at: tensors.to_numpy(leaves[at]) for at in forward.changes(first, 0, {})}
        momenta = _momenta(partial(forward.changes, first, 0), before, names)
        zeros = {at: np.zeros_like(before[at]) for at in momenta}
        sums: Buffers = dict.fromkeys(momenta, 0.0)
        now, count = before, 0
        for batch in chain([first], batches):
            now, count = forward.changes(batch, count, now | zeros), count + 1
            sums = {at: it + now[at].astype(np.float64) for at, it in sums.items()}
    unknown = [
        names[at]
        for at, it in before.items()
        if at not in momenta and it.dtype.kind == "f" and not np.array_equal(it, now[at])
    ]
    if unknown:
        warn(
            f"{abridge(unknown)} is no simple moving average, or may be corrected by a count of "
            f"steps, so it cannot be made a plain mean. It has followed its own rule over "
            f"{count} more batches."
        )
    means = {at: np.array(it / count / (1 - momenta[at]), now[at].dtype) for at, it in sums.items()}
    return {names[at]: it for at, it in (now | means).items()}


def _momenta(
    after: Callable[[Buffers], Buffers], before: Buffers, names: list[str]
) -> dict[int, float]:
    """Of all floats that move, if all follow the rule; otherwise of those named as statistics."""
    usual = after(before)
    # Equinox and Haiku divide by 1 - momentum**count, which a plain mean must not be.
    counts = [
        int(it.min())
        for at, it in before.items()
        if it.dtype.kind in "iu" and it.size == 1 and usual[at] == it + 1
    ]
    # A statistic may stand still on one batch, but a frozen layer's must not be set to 0.
    floats = [at for at, it in before.items() if it.dtype.kind == "f" and it.size]
    nudged = after(before | {at: before[at] * 2 + 1 for at in floats})
    moving = [
        at
        for at in floats
        if not (np.array_equal(usual[at], before[at]) and (nudged[at] == before[at] * 2 + 1).all())
    ]
    named = [at for at in moving if any(it in names[at].split(".")[-1] for it in ("mean", "var"))]
    for chosen in (moving, named):
        with np.errstate(all="ignore"):
            low, high = (
                after(before | {at: np.full_like(before[at], it) for at in chosen})
                for it in (0, _HUGE)
            )
            # By its shortest spelling, as the layer took 1 - momentum before it was rounded.
            found = {at: float(str((high[at] / _HUGE).max())) for at in chosen}
            if all(_follows(before[at], usual[at], low[at], it) for at, it in found.items()):
                is_young = counts and max(found.values(), default=0) ** max(min(counts), 0) > 1e-6
                return {} if is_young else found
    return {}


def _follows(old: Any, new: Any, share: Any, momentum: float) -> bool:
    rounding = 1e-5 * (np.abs(old) + np.abs(new)).max()
    return 0 <= momentum < 1 and bool((np.abs(momentum * old + share - new) <= rounding).all())
