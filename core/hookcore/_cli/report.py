"""`hookcore report`."""

import argparse
from pathlib import Path
from typing import Any

from hookcore._report import write_report


def add_commands(commands: Any) -> None:
    summary = "Draw one or more runs on a self-contained HTML page."
    parser = commands.add_parser("report", help=summary, description=summary)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a trainer's work_dir")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--media-mb",
        type=float,
        default=16.0,
        metavar="MB",
        help="the most that probes may add to the page; default: %(default)g",
    )
    parser.set_defaults(run=_report)


def _report(options: argparse.Namespace) -> None:
    write_report(options.runs, options.output, options.media_mb)
    print(options.output)
