"""A metric's curve in bounded memory."""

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
        self._sums = np.empty((3, 0))  # for each bucket: of the steps, of the values, and of ones

    @property
    def is_thinned(self) -> bool:
        return self.count > len(self.steps)

    def means(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean step and the mean finite value of each bucket."""
        return self._sums[0] / self._sums[2], self._sums[1] / self._sums[2]

    def extend(self, steps: Any, values: Any) -> None:
        new = np.array([steps, values, np.ones(len(steps))], float)
        is_finite = np.isfinite(new[1])
        self.count += len(steps)
        self.steps = np.append(self.steps, new[0])
        self.values = np.append(self.values, np.where(is_finite, new[1], np.nan))
        self._sums = np.hstack([self._sums, new[:, is_finite]])
        if self.count > MOST_POINTS:
            self._thin()

    def _thin(self) -> None:
        width = 2.0 ** np.ceil(np.log2(max(1.0, np.ptp(self.steps) / _MOST_BUCKETS)))
        _, bucket_of = np.unique(self.means()[0] // width, return_inverse=True)
        self._sums = np.array([np.bincount(bucket_of, row) for row in self._sums], float)
        # Values that are not finite get buckets of their own, so that they hide no extreme.
        buckets = self.steps // width * 2 + np.isnan(self.values)
        order = np.lexsort((self.values, buckets))
        starts = np.flatnonzero(np.diff(buckets[order], prepend=-np.inf))
        lowest, highest = order[starts], order[np.append(starts[1:], len(order)) - 1]
        highest = highest[~np.isnan(self.values[highest])]
        kept = np.unique(np.concatenate([lowest, highest, [0, len(order) - 1]]))
        self.steps, self.values = self.steps[kept], self.values[kept]
