"""Runs the scenarios, and writes their refusals for the tests and conformance.md for readers.

With an argument, only the scenarios with that text in their names run again.
"""

import json
import sys
from pathlib import Path

from hookcore.conformance import all_scenarios, kit_names, load_kit

PAGE = Path(__file__).with_name("conformance.md")
REFUSALS = Path(__file__).parents[1] / "tests" / "conformance" / "refusals.json"
INTRODUCTION = """# Conformance

The same scenarios run on every backend. A backend passes each, or refuses it with an
`UnsupportedError` that gives the reason. `jax-fused` is JAX with `fuse=8`.
`paddle-fit` is [HookCallback](paddle.md) inside
`paddle.Model.fit`, and `paddle-engine` is the same inside the auto-parallel Engine. `lightning` and
`transformers` are [HookCallback](lightning-and-transformers.md) inside those trainers, which refuse
the scenarios about what they keep for themselves.

`make table` writes this page from a run on a CPU. `python -m hookcore.conformance` prints a row for
each scenario, and takes `--backend NAME` and `-k TEXT`.

## Scenarios passed
"""


def page(refusals):
    """`refusals` has the reason by scenario and backend; all else passes."""
    backends, groups = kit_names(), {}
    for scenario in all_scenarios():
        groups.setdefault(scenario.name.partition(".")[0], []).append(scenario.name)
    rows = {f"[{it}](../conformance/scenarios/{it}.py)": names for it, names in groups.items()}
    rows["**all**"] = [name for names in groups.values() for name in names]

    def cell(names, backend):
        refused = sum(backend in refusals.get(name, {}) for name in names)
        return f"{len(names) - refused}" + (f" ({refused} refused)" if refused else "")

    table = [["Group", "Scenarios", *backends], ["---"] * (len(backends) + 2)]
    table += [[it, len(names), *(cell(names, at) for at in backends)] for it, names in rows.items()]
    lines = [INTRODUCTION, *(f"| {' | '.join(map(str, row))} |" for row in table)]
    for backend in backends:
        reasons = {}
        for name in rows["**all**"]:
            if backend in refusals.get(name, {}):
                reasons.setdefault(refusals[name][backend], []).append(f"`{name}`")
        if reasons:
            lines += [f"\n## Refused by {backend}\n", "| Reason | Scenarios |", "| --- | --- |"]
            lines += [f"| {reason} | {'<br>'.join(names)} |" for reason, names in reasons.items()]
    return "\n".join(lines) + "\n"


def main(only=""):
    recorded, refusals = json.loads(REFUSALS.read_text()), {}
    if not any(only in it.name for it in all_scenarios()):
        raise SystemExit(f"No scenario has {only!r} in its name.")
    kits = [load_kit(name) for name in kit_names()]
    for scenario in all_scenarios():
        reasons = recorded.get(scenario.name)
        if only in scenario.name:
            print(scenario.name, flush=True)
            outcomes = {kit.name: scenario.run(kit) for kit in kits}
            for backend, outcome in outcomes.items():
                if outcome.status == "fail":
                    raise SystemExit(f"{scenario.name} fails on {backend}:\n{outcome.detail}")
            reasons = {name: it.detail for name, it in outcomes.items() if it.status == "refused"}
        if reasons:
            refusals[scenario.name] = reasons
    REFUSALS.write_text(json.dumps(refusals, indent=2) + "\n")
    PAGE.write_text(page(refusals))


if __name__ == "__main__":
    main(*sys.argv[1:])
