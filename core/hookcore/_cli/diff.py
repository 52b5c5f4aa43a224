"""`hookcore diff`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from hookcore import HookcoreError


def add_commands(add: Any) -> None:
    parser = add(
        "diff", "Find the first step at which two runs differ, and exit with 1 if they do."
    )
    parser.add_argument("runs", nargs=2, type=Path, metavar="RUN", help="a run's work_dir")
    parser.set_defaults(run=_diff)


def _diff(options: argparse.Namespace) -> int:
    from hookcore._diff import compare

    try:
        comparison = compare(*options.runs)
    except (HookcoreError, OSError) as error:  # which is neither agreeing nor parting
        print(f"hookcore: {error}", file=sys.stderr)
        return 2
    print(*comparison.lines(), sep="\n")
    return int(bool(comparison.partings))
