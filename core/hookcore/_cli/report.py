"""`hookcore report`."""

import argparse
from pathlib import Path
from typing import Any

from hookcore._report import watch_report, write_report


def add_commands(add: Any) -> None:
    parser = add("report", "Write a self-contained HTML report of one or more runs.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's work_dir")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="the HTML file to write; default: %(default)s",
    )
    parser.add_argument(
        "--media-mb",
        type=float,
        default=16.0,
        metavar="MB",
        help="the size limit for probes, such as images, in the report; default: %(default)g",
    )
    parser.add_argument(
        "--watch",
        action="store_true",
        help="keep updating the report during training, until Ctrl-C",
    )
    parser.set_defaults(run=_report)


def _report(options: argparse.Namespace) -> None:
    arguments = options.runs, options.output, options.media_mb
    if options.watch:
        watch_report(
            *arguments,
            lambda: print(f"{options.output} follows the runs until Ctrl-C.", flush=True),
        )
    else:
        write_report(*arguments)
        print(options.output)
