"""A metric's curve in bounded memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_POINTS = 2000
"""A longer curve is thinned."""

_MOST_BUCKETS = 600


class Series:
    """Keeps the ends and, of each bucket of steps, the lowest, the highest, the mean and one NaN.

    Buckets are a power of two wide, so thinning in instalments loses no more than doing it once.
    """

    def __init__(self) -> None:
        self.steps: NDArray[np.float64] = np.empty(0)
        self.values: NDArray[np.float64] = np.empty(0)
        self.count = 0
        self.sums = np.empty((3, 0))  # for each bucket: of the steps, of the values, and of ones

    @property
    def is_thinned(self) -> bool:
        return self.count > len(self.steps)

    def means(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean step and the mean finite value of each bucket."""
        return self.sums[0] / self.sums[2], self.sums[1] / self.sums[2]

    def extend(self, steps: Any, values: Any) -> None:
        new = np.array([steps, values, np.ones(len(steps))], float)
        if not (is_finite := np.isfinite(new[1])).all():
            values, new = np.where(is_finite, new[1], np.nan), new[:, is_finite]
        self.steps, self.values = np.append(self.steps, steps), np.append(self.values, values)
        self.sums = np.hstack([self.sums, new])
        self.count += len(steps)
        if self.count > MOST_POINTS:
            self._thin()

    def _thin(self) -> None:
        width = 2.0 ** np.ceil(np.log2(max(1.0, np.ptp(self.steps) / _MOST_BUCKETS)))
        order, starts = _grouped(np.floor(self.sums[0] / self.sums[2] / width))
        self.sums = np.add.reduceat(self.sums[:, order], starts, axis=1)
        # Values that are not finite get buckets of their own, so that they hide no extreme.
        is_nan = np.isnan(self.values)
        order, starts = _grouped(np.floor(self.steps / width) * 2 + is_nan)
        places, values = np.arange(len(is_nan))[order], self.values[order]
        sizes, has_nan = np.diff(starts, append=len(values)), np.isnan(values[starts])
        lows, highs = (
            np.flatnonzero(values == np.repeat(it.reduceat(values, starts), sizes))
            for it in (np.minimum, np.maximum)
        )
        lowest = lows[np.searchsorted(lows, starts[~has_nan])]
        highest = highs[np.searchsorted(highs, (starts + sizes)[~has_nan]) - 1]
        is_kept = np.zeros(len(values), bool)
        is_kept[places[np.concatenate([lowest, highest, starts[has_nan]])]] = True
        is_kept[[0, -1]] = True
        kept = np.flatnonzero(is_kept)
        self.steps, self.values = self.steps[kept], self.values[kept]


def _grouped(buckets: Any) -> tuple[Any, Any]:
    """The order in which each bucket's members are together, and where each starts in it."""
    is_in_order = (buckets[1:] >= buckets[:-1]).all()
    order = slice(None) if is_in_order else np.argsort(buckets, kind="stable")
    ordered = buckets[order]
    return order, np.flatnonzero(np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]))
