"""Runs the scenarios and prints a table of them by backend."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence

from hookcore import ConfigError
from hookcore.conformance import Kit, Outcome, all_scenarios, kit_names, load_kit


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m hookcore.conformance", description=__doc__)
    parser.add_argument(
        "--backend",
        action="append",
        metavar="NAME",
        help="a backend or host to test, which can be repeated; default: all that are installed",
    )
    parser.add_argument(
        "-k",
        default="",
        metavar="TEXT",
        help="run only the scenarios whose names contain this text",
    )
    options = parser.parse_args(arguments)
    try:
        kits = _load(options.backend)
    except (ConfigError, ModuleNotFoundError) as error:
        parser.error(str(error))
    scenarios = [it for it in all_scenarios() if options.k in it.name]
    if not (kits and scenarios):
        parser.error(f"no scenario matches {options.k!r}" if kits else "no backend is installed")

    table = Table([kit.name for kit in kits], max(len(it.name) for it in scenarios))
    print(table.header())
    for scenario in scenarios:
        print(table.row(scenario.name, [scenario.run(kit) for kit in kits]), flush=True)
    print(table.footer())
    for name, detail in table.failures:
        print(f"\n{name} failed:\n{detail}", file=sys.stderr)
    return 1 if table.failures else 0


def _load(names: list[str] | None) -> list[Kit]:
    kits = []
    for name in names or kit_names():
        try:
            kits.append(load_kit(name))
        except ModuleNotFoundError as error:
            if names:
                raise
            print(f"Leaving out {name}: {error.name} is not installed.", file=sys.stderr)
    return kits


class Table:
    """Markdown, with a numbered note for each reason that a scenario has not run."""

    def __init__(self, backends: list[str], width: int) -> None:
        self._backends = backends
        self._widths = [width, *(max(len(name), 19) for name in backends)]
        self._reasons: list[str] = []
        self._statuses: list[str] = []
        self.failures: list[tuple[str, str]] = []

    def header(self) -> str:
        rule = self._line(["-" * width for width in self._widths])
        return f"{self._line(['scenario', *self._backends])}\n{rule}"

    def row(self, scenario: str, outcomes: list[Outcome]) -> str:
        cells = [scenario]
        for backend, (status, detail) in zip(self._backends, outcomes, strict=True):
            self._statuses.append(status)
            has_reason = status not in ("pass", "fail")
            if has_reason and detail not in self._reasons:
                self._reasons.append(detail)
            if status == "fail":
                self.failures.append((f"{scenario} on {backend}", detail))
            note = f" ({self._reasons.index(detail) + 1})" if has_reason else ""
            cells.append("FAIL" if status == "fail" else status + note)
        return self._line(cells)

    def footer(self) -> str:
        notes = "".join(f"\n{at}. {reason}" for at, reason in enumerate(self._reasons, 1))
        counts = Counter(self._statuses)
        totals = [f"{counts.pop('pass', 0)} passed", f"{counts.pop('fail', 0)} failed"]
        totals += [
            f"{counts.pop('refused', 0)} refused",
            *(f"{n} {it}" for it, n in counts.items()),
        ]
        return f"{notes}{notes and chr(10)}\n{', '.join(totals)}"

    def _line(self, cells: list[str]) -> str:
        padded = (cell.ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        return f"| {' | '.join(padded)} |"


if __name__ == "__main__":
    raise SystemExit(main())
