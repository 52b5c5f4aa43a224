"""Drawing a metric as SVG. No text of the user's comes here: titles and legends are HTML."""

import io
import re
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from matplotlib import style, ticker
from matplotlib.figure import Figure

from hookcore._report.runs import Run

_COLOURS = (
    *("#2f6fde", "#e8710a", "#12a37f", "#d6409f", "#8957e5"),
    *("#b59410", "#1ba3c6", "#d83a3a", "#6b8e23", "#7d8590"),
)
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)))
_GREY = "#7d8590"  # readable on the light page and on the dark one
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hookcore",
    "font.size": 8.5,
    "text.parse_math": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "xtick.major.pad": 5,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.edgecolor": _GREY,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.ymargin": 0.09,
    "grid.color": _GREY,
    "grid.alpha": 0.2,
    "grid.linewidth": 0.6,
}
_MARKS_ACROSS = 100
_LARGEST = 1e100  # matplotlib's margins and ticks overflow near the end of the floats


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def wants_log_scale(runs: Sequence[Run], metric: str) -> bool:
    """Whether a few large values would flatten the rest of the curve."""
    values = np.concatenate([run.series[metric].values for run in runs if metric in run.series])
    values = values[np.isfinite(values)]
    return bool(len(values) and values.min() > 0 and values.max() / 10 > np.median(values))


def chart(runs: Sequence[Run], metric: str, *, log_scale: bool) -> str:
    """The runs' curves, overlaid. The parts of run `n` have the class `run-n`."""
    with style.context(["default", _STYLE]):  # whatever the user's matplotlibrc says
        figure = Figure((4.4, 2.35))
        axes = figure.add_axes((0.135, 0.1, 0.84, 0.88))
        span = max(
            1, *(it.from_step for run in runs for it in run.events), *(it.last_step for it in runs)
        )
        if log_scale:
            axes.set_yscale("log")
        numbers = count()
        for index, run in enumerate(runs):
            if metric in run.series:
                for artist in _curve(axes, run, metric, index) + _marks(axes, run, index, span):
                    artist.set_gid(f"run-{index}-{next(numbers)}")
        axes.set_xlim(-0.015 * span, 1.015 * span)
        _label_ticks(axes, log_scale)
        drawing = io.StringIO()
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(drawing, format="svg", transparent=True, metadata=unsigned)
    return _for_page(drawing.getvalue())


def _curve(axes: Any, run: Run, metric: str, index: int) -> list[Any]:
    series = run.series[metric]
    is_finite = np.isfinite(series.values)
    look = {"color": colour(index), "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)]}
    drawn: list[Any] = axes.plot(
        series.steps[is_finite],
        series.values[is_finite].clip(-_LARGEST, _LARGEST),
        linewidth=0.9 if series.count > 500 else 1.3,
        alpha=0.4 if series.is_thinned else 1,
        marker="o" if is_finite.sum() <= 40 else "",
        markersize=2.2,
        **look,
    )
    if series.is_thinned:  # the extremes are a pale band, and the means a line through it
        steps, means = series.means()
        drawn += axes.plot(steps, means.clip(-_LARGEST, _LARGEST), linewidth=1.2, zorder=3, **look)
    return drawn + _symbols(axes, series.steps[~is_finite], 0.96, "x", colour(index))


def _marks(axes: Any, run: Run, index: int, span: int) -> list[Any]:
    def distinct(kind: str) -> list[Any]:
        places = {it.step * _MARKS_ACROSS // span: it for it in run.events_of(kind)}
        return list(places.values())

    own, row = colour(index), 0.018 + 0.028 * (index % 3)
    drawn = _symbols(axes, [it.step for it in distinct("checkpoint")], row, "|", own)
    drawn += _symbols(axes, [it.step for it in distinct("resume")], 0.97, ">", own)
    drawn += _symbols(axes, [it.from_step for it in distinct("rollback")], 0.97, "<", own)
    for it in distinct("resume"):
        drawn.append(axes.axvline(it.step, color=own, linewidth=0.7, linestyle=(0, (3, 3))))
    for it in distinct("rollback"):
        drawn.append(axes.axvspan(it.step, it.from_step, color=own, alpha=0.16, linewidth=0.5))
    return drawn


def _symbols(axes: Any, steps: Any, height: float, marker: str, own: str) -> list[Any]:
    if not len(steps):
        return []
    look = {"color": own, "markersize": 4.5, "markeredgewidth": 0.9, "scaley": False}
    across = axes.get_xaxis_transform()
    return list(axes.plot(steps, [height] * len(steps), marker, transform=across, **look))


def _label_ticks(axes: Any, log_scale: bool) -> None:
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    if log_scale:
        low, high = axes.get_ylim()
        within = (1, 3) if high / low < 1000 else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=within, numticks=8))
        axes.yaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: number(value, 6)))


def number(value: float, digits: int = 4) -> str:
    if not np.isfinite(value):
        return "not finite"
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.{digits}g}{letter}"
    if 0 < abs(value) < 1e-3 or abs(value) >= 1e12:
        mantissa, exponent = f"{value:.{digits - 2}e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value + 0.0:.{digits}g}"


def _for_page(svg: str) -> str:
    """Make a stand-alone drawing one of many on a page, styled by that page."""
    svg = svg[svg.index("<svg") :]
    svg = re.sub(r' (?:width|height)="[\d.]+pt"| xmlns(?::\w+)?="[^"]*"', "", svg)
    svg = re.sub(r"<style.*?</style>", "", svg, flags=re.DOTALL)
    svg = svg.replace("stroke-opacity: 0.4", "opacity: 0.4")  # or crossings would darken the band
    svg = re.sub(r'<g id="(run-\d+)-\d+"', r'<g class="\1"', svg)
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    svg = re.sub(r"(?<=[ML] )(-?\d+\.\d\d)\d* (-?\d+\.\d\d)\d*", r"\1 \2", svg)
    return re.sub(r"\s*\n\s*", " ", svg)
