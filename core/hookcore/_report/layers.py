"""Layer statistics as heat maps: one row for each tensor, and the steps across."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from hookcore._report.charts import number
from hookcore._report.runs import Run

KINDS = {
    "weight_norm/": "Weight norm",
    "grad_norm/": "Gradient norm",
    "update_ratio/": "Update ratio",
}
_MOST_ROWS, _MOST_COLUMNS, _MOST_LABELS = 1000, 300, 40


def heat_maps(runs: Sequence[Run], left_out: Counter[str]) -> str:
    cards = []
    for index, run in enumerate(runs):
        for prefix, title in KINDS.items():
            names = [it for it in run.series if it.startswith(prefix)]
            left_out[f"tensors beyond the first {_MOST_ROWS:,} of a heat map"] += len(
                names[_MOST_ROWS:]
            )
            if names:
                body = _heat_map(run, names[:_MOST_ROWS], prefix)
                heading = f"<h3>{title}<small>{escape(run.name)}</small></h3>"
                cards.append(f'<div class="card run-{index}">{heading}{body}</div>')
    return "".join(cards)


def _heat_map(run: Run, names: list[str], prefix: str) -> str:
    from matplotlib import colormaps
    from matplotlib.image import imsave

    steps = np.unique(np.concatenate([run.series[it].steps for it in names]))
    edges = np.linspace(steps[0], steps[-1], min(len(steps), _MOST_COLUMNS))
    cells = np.array([_row(run.series[it], edges) for it in names])
    positive = cells[cells > 0]
    low, high = (positive.min(), positive.max()) if positive.size else (1.0, 1.0)
    shares = np.log(np.maximum(cells, low) / low) / (np.log(high / low) or 1)
    colours = colormaps["viridis"](shares, bytes=True)
    colours[np.isnan(cells)], colours[cells < 0] = (230, 40, 40, 255), (0, 0, 0, 0)
    imsave(png := io.BytesIO(), colours, format="png")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    shown = names[:: -(-len(names) // _MOST_LABELS)]
    labels = "".join(
        f'<span title="{escape(it)}">{escape(it.removeprefix(prefix))}</span>' for it in shown
    )
    return (
        f'<div class="heat"><div>{labels}</div><img src="{source}" alt=""></div>'
        f'<p class="key"><span>steps {steps[0]:,.0f} to {steps[-1]:,.0f}</span>'
        f'<span>{number(low)} <i class="ramp"></i> {number(high)}, log</span>'
        "<span>red: not finite</span></p>"
    )


def _row(series: Any, edges: Any) -> Any:
    """The largest value of each column, so that no spike is lost; -1 where there is none."""
    row = np.full(len(edges), -1.0)
    columns = np.abs(series.steps[:, None] - edges).argmin(1)
    with np.errstate(invalid="ignore"):
        np.maximum.at(row, columns, series.values)
    return row
