"""Putting the page together."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from html import escape

import numpy as np

from hookcore import HookcoreError
from hookcore._diff import compare
from hookcore._report import reloading, story
from hookcore._report.charts import chart, colour, number, wants_log_scale
from hookcore._report.configs import config_table
from hookcore._report.galleries import Galleries
from hookcore._report.layers import KINDS, heat_maps
from hookcore._report.runs import Run
from hookcore._report.series import MOST_POINTS
from hookcore._report.style import STYLE

_MOST_CHARTS = 120
_MOST_EVENTS_NAMED = 4
_MOST_COMPARED = 8
_NOT_DRAWN = ("epoch", "time/left")
_SPEED = {
    "lr": "Learning rate",
    "time/samples_per_second": "Samples per second",
    "time/tokens_per_second": "Tokens per second",
    "throughput/mfu": "Model FLOPs utilization",
    "throughput/flops_per_step": "FLOPs per step",
    "time/step": "Seconds per step",
    "time/data": "Seconds waiting for data",
    "memory/peak_bytes": "Peak memory in bytes",
}
_THINNED = f"points of curves over {MOST_POINTS:,} long, drawn as means (line) and extremes (band)"
# The page can neither run a foreign script nor fetch anything, whatever a run's files hold.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_KEY = (
    '<p class="key"><span><b>|</b> checkpoint</span><span><b>&#9656;</b> resume</span>'
    "<span><b>&#9666;</b> rollback, with the repeated steps shaded</span>"
    "<span><b>&times;</b> not finite</span><span>Across: steps</span></p>"
)


def page(
    runs: Sequence[Run], media_bytes: int, *, is_watched: bool = False, keeps_place: bool = False
) -> str:
    """One that `is_watched` reloads itself, and the last of those `keeps_place` once more."""
    has_script = is_watched or keeps_place
    policy = f"{_POLICY}; {reloading.POLICY}" if has_script else _POLICY
    names = list(dict.fromkeys(name for run in runs for name in run.series))
    own = [it for it in names if not it.startswith((*KINDS, "system/"))]
    metrics = sorted((it for it in own if it not in (*_NOT_DRAWN, *_SPEED)), key=_importance)
    galleries = Galleries(runs, media_bytes)
    drawn = [it for run in runs for name, it in run.series.items() if name not in _NOT_DRAWN]
    left_out = Counter(
        {
            f"metrics beyond the first {_MOST_CHARTS}": len(metrics[_MOST_CHARTS:]),
            "lines of the logs that cannot be read": sum(run.unreadable_lines for run in runs),
            _THINNED: sum(series.count - len(series.steps) for series in drawn),
        }
    )
    curves = "".join(_card(runs, it, it) for it in metrics[:_MOST_CHARTS])
    speed = "".join(_card(runs, it, title) for it, title in _SPEED.items() if it in names)
    system = [it for it in names if it.startswith("system/")][:_MOST_CHARTS]
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            f"<title>{title} - hookcore report</title>",
            f"<style>{STYLE}{''.join(map(_run_style, range(len(runs))))}</style></head>",
            '<body data-watched="yes">' if is_watched else "<body>",
            f"<h1>{title}<small>hookcore report</small></h1>",
            _summary(runs),
            # A comparison reads the logs from their start, so it waits for the last page.
            _section("Where the runs part", "" if is_watched else _partings(runs)),
            _section(
                "Metrics", curves or "<p>Nothing has been logged yet.</p>", _KEY if curves else ""
            ),
            _section("Where the time went", story.time_picture(runs) + story.attempts(runs)),
            _section("Config", config_table(runs)),
            _section("Rate and speed", speed),
            _section("Layers", heat_maps(runs, left_out)),
            _section(
                "System", "".join(_card(runs, it, it.removeprefix("system/")) for it in system)
            ),
            _section("Probes", galleries.html),
            _section("Left out", _omissions(left_out + galleries.left_out)),
            f"<script>{reloading.SCRIPT}</script>" * has_script,
            "</body></html>\n",
        ]
    )


def _importance(name: str) -> tuple[bool, bool]:
    return name not in ("train/loss", "val/loss"), not name.startswith(("train/", "val/"))


def _run_style(index: int) -> str:
    hidden = f"body:has(#show-{index}:not(:checked)) .run-{index}:not(.runs tr){{display:none}}"
    return f".run-{index}{{--run:{colour(index)}}}{hidden}"


def _section(title: str, cards: str, key: str = "") -> str:
    return f'<header><h2>{title}</h2>{key}</header><div class="grid">{cards}</div>' if cards else ""


def _summary(runs: Sequence[Run]) -> str:
    rows = []
    for index, run in enumerate(runs):
        epoch = run.series["epoch"].values[-1] if "epoch" in run.series else np.nan
        resumes = [f"at {it.step:,}" for it in run.events_of("resume")]
        rollbacks = [f"{it.from_step:,} &rarr; {it.step:,}" for it in run.events_of("rollback")]
        rows.append(
            f'<tr class="run-{index}"><th><label><input type="checkbox" id="show-{index}" checked>'
            f"{escape(run.name)}</label><td>{run.status or '-'}<td>{max(run.step, run.last_step):,}"
            f"<td>{f'{epoch + 1:,.0f}' if np.isfinite(epoch) else '-'}"
            f"<td>{len(run.events_of('checkpoint')):,}<td>{_few(resumes)}<td>{_few(rollbacks)}"
        )
    head = "<tr><th>Run<td>Status<td>Step<td>Epoch<td>Checkpoints<td>Resumes<td>Rollbacks"
    return (
        f'<div class="card"><table class="runs"><thead>{head}<tbody>{"".join(rows)}</table></div>'
    )


def _partings(runs: Sequence[Run]) -> str:
    """Each other run against the first."""
    cards = []
    for run in runs[1 : 1 + _MOST_COMPARED]:
        with suppress(HookcoreError):  # they have nothing to compare
            first, *rest = compare(runs[0].folder, run.folder, reads_weights=False).lines()
            details = "".join(f"<br>{escape(it)}" for it in rest)
            heading = f"<h3>{escape(runs[0].name)} and {escape(run.name)}</h3>"
            cards.append(f'<div class="card">{heading}<b>{escape(first)}</b>{details}</div>')
    return "".join(cards)


def _few(texts: list[str]) -> str:
    rest = len(texts) - _MOST_EVENTS_NAMED
    return "; ".join(texts[:_MOST_EVENTS_NAMED]) + f" and {rest:,} more" * (rest > 0) or "none"


def _card(runs: Sequence[Run], metric: str, title: str) -> str:
    rows = []
    for index, run in enumerate(runs):
        if metric in run.series:
            values = run.series[metric].values
            figures = (values[-1], np.fmin.reduce(values), np.fmax.reduce(values))
            cells = "".join(f"<td>{number(it)}" for it in figures)
            rows.append(f'<tr class="run-{index}"><th><i class="dot"></i>{escape(run.name)}{cells}')
    log_scale = metric != "lr" and wants_log_scale(runs, metric)
    return (
        f'<div class="card"><h3>{escape(title)}{"<small>log scale</small>" * log_scale}</h3>'
        f"{chart(runs, metric, log_scale=log_scale)}"
        f'<table class="figures"><thead><tr><th><td>last<td>min<td>max'
        f"<tbody>{''.join(rows)}</table></div>"
    )


def _omissions(left_out: Counter[str]) -> str:
    rows = "".join(f"<tr><td>{count:,}<th>{escape(what)}" for what, count in left_out.items())
    return f'<div class="card wide"><table class="omitted">{rows}</table></div>' if rows else ""
