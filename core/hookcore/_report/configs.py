"""The table of the runs' configs."""

from collections.abc import Sequence
from html import escape

from hookcore._contracts.config import flattened
from hookcore._report.runs import Run

_MOST_SETTINGS = 500
_LONGEST_VALUE = 200


def config_table(runs: Sequence[Run]) -> str:
    """Settings in which the runs differ come first; those that they share are folded away."""
    configs = [flattened(run.config) for run in runs]
    differing: list[str] = []
    shared: list[str] = []
    for key in list(dict.fromkeys(key for it in configs for key in it))[:_MOST_SETTINGS]:
        values = [repr(it[key])[:_LONGEST_VALUE] if key in it else "-" for it in configs]
        is_shared = len(set(values)) == 1
        cells = "".join(f"<td>{escape(it)}" for it in values[: 1 if is_shared else None])
        (shared if is_shared else differing).append(f"<tr><th>{escape(key)}{cells}")
    html = ""
    if differing:
        names = "".join(f"<td>{escape(run.name)}" for run in runs)
        head = f"<thead><tr><th>Differs{names}"
        html += f'<table class="config">{head}<tbody>{"".join(differing)}</table>'
    if shared:
        label = f"{len(shared)} setting{'s' * (len(shared) > 1)}{' in common' * (len(runs) > 1)}"
        table = f'<table class="config">{"".join(shared)}</table>'
        html += (
            f"<details{'' if differing else ' open'}><summary>{label}</summary>{table}</details>"
        )
    return f'<div class="card wide">{html}</div>' if html else ""
