"""Every scenario on every backend, held to the table that the docs show."""

import re
from pathlib import Path

import pytest

from hookcore.conformance import all_scenarios, kit_names, load_kit


def documented():
    page = Path(__file__).parents[2] / "docs" / "backends.md"
    rows = [re.findall(r"[^|\s][^|]*?(?= *\|)", it) for it in page.read_text().splitlines()]
    [backends] = [row[1:] for row in rows if row[:1] == ["scenario"]]
    return {
        (row[0], backend): cell.split()[0]
        for row in rows
        if len(row) == len(backends) + 1 and "." in row[0]
        for backend, cell in zip(backends, row[1:], strict=True)
    }


def cases():
    for backend in kit_names():
        for scenario in all_scenarios():
            # Those with two processes stay on one worker, which keeps the processes running.
            shares_ranks = scenario.name.startswith("rank")
            marks = [pytest.mark.xdist_group(f"ranks-{backend}")] if shares_ranks else []
            yield pytest.param(backend, scenario, id=f"{backend}-{scenario.name}", marks=marks)


@pytest.mark.parametrize(("backend", "scenario"), list(cases()))
def test_scenario(backend, scenario):
    outcome = scenario.run(load_kit(backend))
    assert outcome.status != "fail", outcome.detail
    listed = documented().get((scenario.name, backend))
    # A GPU may pass what the documented run, on a CPU, had to refuse.
    assert listed in (outcome.status, "refused"), f"Run `make table`. {outcome.detail}"


def test_the_table_lists_only_real_scenarios():
    assert {name for name, _ in documented()} == {it.name for it in all_scenarios()}
