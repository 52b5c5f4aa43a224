"""Runs the scenarios, and writes their outcomes for the tests and conformance.md for readers.

With an argument, only the scenarios with that text in their names run again, or only that kit.
"""

import json
import runpy
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from hookcore.conformance import all_scenarios, kit_names, load_kit

PAGE = Path(__file__).with_name("conformance.md")
OUTCOMES = Path(__file__).parents[1] / "tests" / "conformance" / "outcomes.json"
STAND_IN = "torch-stand-in"
STAND_IN_KIT = Path(__file__).parents[1] / "tests" / "backends" / "stand_in" / "stand_in_kit.py"
COLUMNS = [*kit_names(), STAND_IN]
INTRODUCTION = """# Conformance

The same scenarios run on every backend, and inside every host through its public `HookCallback`, on
one process and on two. `jax-fused` is JAX with `fuse=8`, `paddle-fit` is `paddle.Model.fit`, and
`paddle-engine` is Paddle's auto-parallel Engine. `keras-jax` and `keras-torch` are Keras on those
backends, on one process. A cell counts the scenarios that pass, and then:

| Mark | Means |
|---|---|
| refused | hookcore raises `UnsupportedError` there, with the reason |
| n/a | not applicable: the host keeps the scenario's subject for itself |
| untested | the kit cannot set the scenario up, so nothing is known |

`torch-stand-in` is PyTorch on a device that is not the CPU but computes there. It refuses mixed
devices as a GPU does, but shows no races and runs no CUDA code.

`make table` writes this page from a run on a CPU. `python -m hookcore.conformance` prints a row for
each scenario, with the reason if it does not pass, and takes `--backend NAME` and `-k TEXT`. The
scenarios are in `conformance/scenarios/`, a file for each group."""
PARTS = {
    "hook_contract": "What a hook may rely on in any loop",
    "own_loop": "What hookcore's own loop does",
}
MARKS = {"refused": "refused", "not applicable": "n/a", "not tested": "untested"}


def table(rows):
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return [head, "|---" * len(rows[0]) + "|", *body]


def page(outcomes):
    """`outcomes` has, by kit and then by status and reason, the scenarios that do not pass."""
    kits, lines = COLUMNS, [INTRODUCTION]

    def cell(names, kit):
        counts = Counter()
        for status, reasons in outcomes.get(kit, {}).items():
            counts[status] += sum(len(names & set(it)) for it in reasons.values())
        others = ", ".join(f"{counts[it]} {mark}" for it, mark in MARKS.items() if counts[it])
        return f"{len(names) - counts.total()}" + (f" ({others})" if others else "")

    for part, title in PARTS.items():
        groups = {}
        for it in all_scenarios():
            if it.part == part:
                groups.setdefault(f"`{it.group}`", set()).add(it.name)
        groups["**all**"] = set().union(*groups.values())
        rows = [[it, len(own), *(cell(own, kit) for kit in kits)] for it, own in groups.items()]
        lines += [f"\n## {title}\n", *table([["Group", "Scenarios", *kits], *rows])]
    return "\n".join(lines) + "\n"


def by_scenario(column):
    """One kit's part of `outcomes`, as the status and the reason of each scenario."""
    return {
        name: (status, reason)
        for status, reasons in column.items()
        for reason, names in reasons.items()
        for name in names
    }


def run_column(name, recorded, only):
    kit = runpy.run_path(str(STAND_IN_KIT))["StandInKit"]() if name == STAND_IN else load_kit(name)
    known, column, failures = by_scenario(recorded), {}, []
    for scenario in all_scenarios():
        status, reason = known.get(scenario.name, ("pass", ""))
        if only == name or only in scenario.name:
            status, reason = scenario.run(kit)
        if status == "fail":
            failures.append(f"{scenario.name} fails on {name}:\n{reason}")
        elif status != "pass":
            column.setdefault(status, {}).setdefault(reason, []).append(scenario.name)
    return column, failures


def main(only=""):
    outcomes = json.loads(OUTCOMES.read_text())
    kits = [only] if only in COLUMNS else COLUMNS
    if only not in kits and not any(only in it.name for it in all_scenarios()):
        raise SystemExit(f"No kit is named {only!r}, and no scenario has that in its name.")
    # A process for each, since a host may set its framework up for itself.
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = {it: pool.submit(run_column, it, outcomes.get(it, {}), only) for it in kits}
    outcomes |= {name: it.result()[0] for name, it in jobs.items()}
    OUTCOMES.write_text(json.dumps(outcomes, indent=1) + "\n")
    PAGE.write_text(page(outcomes))
    if failures := [failure for it in jobs.values() for failure in it.result()[1]]:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
