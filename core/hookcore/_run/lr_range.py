"""The result of `trainer.find_lr`."""

import math
import os
from itertools import pairwise

from hookcore._contracts.refusals import missing_framework

_SMOOTHING = 0.7
_DIVERGED = 3.0
_SPAN = 4


class LrRange:
    """The result of `find_lr`: the training loss at each learning rate, until it diverged."""

    def __init__(self) -> None:
        self.lrs: list[float] = []
        self.losses: list[float] = []
        self._smooth: list[float] = []

    def add(self, lr: float, loss: float) -> bool:
        """Record the loss at one learning rate. Returns False once the loss has diverged."""
        if not math.isfinite(loss):
            return False
        smooth = self._smooth
        smooth.append(_SMOOTHING * smooth[-1] + (1 - _SMOOTHING) * loss if smooth else loss)
        self.lrs.append(lr)
        self.losses.append(loss)
        return smooth[-1] - min(smooth) <= _DIVERGED * max(abs(smooth[0]), abs(min(smooth)))

    @property
    def suggestion(self) -> float | None:
        """The learning rate at which the smoothed loss falls fastest before its lowest point; None
        if it never falls."""
        smooth = self._smooth
        lowest = smooth.index(min(smooth)) if smooth else 0
        falls = [before - after for before, after in pairwise(smooth[: lowest + 1])]
        if not falls:
            return None
        # The first values are barely smoothed, so their noise must not pass for a fall.
        places = range(min(2 * _SPAN, len(falls) - 1), len(falls))
        best = max(places, key=lambda at: sum(falls[max(0, at - _SPAN + 1) : at + 1]))
        return self.lrs[max(0, best - _SPAN // 2)]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Plot the loss against the learning rate into an image file. It needs the extra
        "plots"."""
        try:
            from matplotlib.figure import Figure
        except ModuleNotFoundError as error:
            raise missing_framework("plots", error) from error

        figure = Figure(layout="tight")
        axes = figure.subplots(
            subplot_kw={"xscale": "log", "xlabel": "learning rate", "ylabel": "loss"}
        )
        axes.plot(self.lrs, self.losses, color="lightgray")
        axes.plot(self.lrs, self._smooth, label="smoothed")
        if (suggestion := self.suggestion) is not None:
            axes.axvline(suggestion, color="C1", label=f"suggestion: {suggestion:.2g}")
        axes.legend()
        figure.savefig(path)
