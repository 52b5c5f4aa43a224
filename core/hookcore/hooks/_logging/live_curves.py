"""The curves under a notebook's progress bar."""

from __future__ import annotations

import importlib
from time import monotonic
from typing import Any

from hookcore import BaseTrainer, History

_LEAST_SECONDS, _MOST_POINTS = 2.0, 1000
_PAUSE_FOR_EACH_SECOND_OF_DRAWING = 30


class LiveCurves:
    """It takes what has been read anyway, and draws for a thirtieth of the time at the most."""

    def __init__(self) -> None:
        self._curves, self._due = History(), 0.0
        self._output: Any = None

    def go_on_from(self, earlier: History) -> None:
        self._curves = History()
        for name in (it for it in earlier if it.startswith(("train/", "val/"))):
            self._curves[name] = list(earlier[name])
            self._curves.steps[name] = list(earlier.steps[name])

    def note(self, trainer: BaseTrainer, prefix: str) -> None:
        """Add the latest values of the metrics whose names start with `prefix`."""
        curves = self._curves
        for name, value in trainer.metrics.already_read().items():
            is_new = name not in curves or prefix != "train/" or curves[name][-1] != value
            if name.startswith(prefix) and is_new:
                curves.add(trainer.step, {name: value})
                if len(curves[name]) > _MOST_POINTS:
                    del curves[name][1::2], curves.steps[name][1::2]
        if monotonic() >= self._due:
            self.draw()

    def draw(self) -> None:
        if not self._curves:
            return
        began = monotonic()
        if self._output is None:
            display = importlib.import_module("IPython.display").display
            self._output = display(self._curves, display_id=True, include=["image/png"])
        else:
            self._output.update(self._curves, include=["image/png"])
        pause = _PAUSE_FOR_EACH_SECOND_OF_DRAWING * (monotonic() - began)
        self._due = monotonic() + max(_LEAST_SECONDS, pause)
