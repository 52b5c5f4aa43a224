"""Where the runs' time went, and how their attempts ended."""

from collections.abc import Sequence
from html import escape

from hookcore._folder.words import TIME_LABELS, duration, ending, moment, slowest_rank
from hookcore._report.runs import Run

_COLOURS = {
    "start": "#7d8590",
    "train": "#12a37f",
    "data": "#e8a50a",
    "evaluation": "#2f6fde",
    "checkpoint": "#8957e5",
    "lost": "#d83a3a",
}
_MOST_ATTEMPTS = 20


def time_picture(runs: Sequence[Run]) -> str:
    """One bar for each run, all on the same scale."""
    longest = max((sum(run.time.values()) for run in runs if run.time), default=0.0)
    if not longest:
        return ""
    rows = [_bar(index, run, longest) for index, run in enumerate(runs) if run.time]
    key = "".join(
        f'<span><i class="dot" style="background:{_COLOURS[part]}"></i>{label}</span>'
        for part, label in TIME_LABELS.items()
    )
    head = "<thead><tr><th><th><td>all attempts<td>goodput"
    return (
        f'<div class="card wide"><table class="time">{head}<tbody>{"".join(rows)}</table>'
        f'<p class="key">{key}</p></div>'
    )


def _bar(index: int, run: Run, longest: float) -> str:
    time = run.time or {}
    parts = "".join(
        f'<i style="width:{100 * max(0, seconds) / longest:.2f}%;background:{_COLOURS[part]}" '
        f'title="{TIME_LABELS[part]}: {duration(seconds)}"></i>'
        for part, seconds in time.items()
    )
    return (
        f'<tr class="run-{index}"><th>{escape(run.name)}<th><div class="bar">{parts}</div>'
        f"<td>{duration(sum(time.values()))}<td>{run.goodput or 0:.0%}"
    )


def attempts(runs: Sequence[Run]) -> str:
    """Only for runs that have more to tell than one attempt that has gone well."""
    cards = []
    for index, run in enumerate(runs):
        last = run.latest_attempt
        if last is None or not (run.attempts[1:] or last.error or last.slowest_rank):
            continue
        rows = "".join(
            f"<tr><th>{escape(ending(it))}<td>{it.first_step:,} &rarr; {it.step:,}"
            f"<td>{moment(it.began)}"
            for it in run.attempts[-_MOST_ATTEMPTS:]
        )
        error = (
            "\n".join(filter(None, [last.error.message, last.error.replay])) if last.error else ""
        )
        cards.append(
            f'<div class="card wide run-{index}"><h3>{escape(run.name)}'
            f'<small>{slowest_rank(last)}</small></h3><table class="figures"><thead><tr>'
            f"<th>attempt<td>steps<td>began<tbody>{rows}</table>"
            f"{f'<pre>{escape(error)}</pre>' * bool(error)}</div>"
        )
    return "".join(cards)
