"""What `fit` returns."""

from __future__ import annotations

import importlib
import importlib.util
import io
import os
from pathlib import Path
from typing import Any

from hookcore._contracts.errors import suggest
from hookcore._contracts.refusals import missing_framework

_MOST_CHARTS, _CHARTS_IN_A_ROW = 12, 3


class History(dict[str, list[float]]):
    """Each metric's values: one for each evaluation, or one mean for each training epoch."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[str, list[int]] = {}
        """For each metric, the step at which each of its values was taken."""

    def add(self, step: int, values: dict[str, float]) -> None:
        """Record the metrics of one step."""
        for name, value in values.items():
            self.setdefault(name, []).append(value)
            self.steps.setdefault(name, []).append(step)

    def __missing__(self, name: str) -> list[float]:
        known = ", ".join(self) or "none"
        raise KeyError(f"The history has no {name!r}; it has: {known}.{suggest(str(name), self)}")

    def to_frame(self) -> Any:
        """A pandas frame with the step as its index, and NaN where a step lacks a metric."""
        pandas = _imported("pandas")
        columns = {name: dict(zip(self.steps[name], it, strict=True)) for name, it in self.items()}
        return pandas.DataFrame(columns, dtype=float).sort_index().rename_axis("step")

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the curves, which is also saved to `path` if that is given.

        `train/loss` and `val/loss` share a chart, and so on, up to twelve charts.
        """
        charts: dict[str, list[str]] = {}
        for name in sorted(self, key=lambda it: not it.endswith("/loss")):
            is_a_mean = name.startswith(("train/", "val/"))
            charts.setdefault(name.partition("/")[2] if is_a_mean else name, []).append(name)
        titles = list(charts)[:_MOST_CHARTS]
        columns = max(1, min(len(titles), _CHARTS_IN_A_ROW))
        rows = max(1, -(-len(titles) // columns))
        # Not through pyplot, which would need a display, and would keep each figure for ever.
        figure = _imported("matplotlib.figure").Figure((4.2 * columns, 2.8 * rows), layout="tight")
        for place, title in enumerate(titles, 1):
            axes = figure.add_subplot(rows, columns, place, xlabel="step")
            axes.set_title(title, parse_math=False)
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.grid(alpha=0.25)
            for name in charts[title]:
                marker = "." if len(self[name]) <= 40 else ""
                axes.plot(self.steps[name], self[name], marker=marker, label=name.partition("/")[0])
            if charts[title] != [title]:
                axes.legend(frameon=False)
        if path is not None:
            (file := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(file)
        figure._repr_png_ = lambda: _as_png(figure)  # a notebook shows it without pyplot too
        return figure

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows."""
        return _as_png(self.plot()) if self and importlib.util.find_spec("matplotlib") else None


def _as_png(figure: Any) -> bytes:
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _imported(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_framework("plots", error) from error
