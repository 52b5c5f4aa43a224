"""`hookcore stop`, `save` and `eval`: asking a run that is alive."""

import argparse
import json
import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hookcore import HookcoreError
from hookcore._checkpoint.live import answer_path, request_path, status_of

_HELP = {
    "stop": "Ask a running job to evaluate, save a checkpoint and stop.",
    "save": "Ask a running job to save a checkpoint.",
    "eval": "Ask a running job to evaluate on its validation data.",
}


def add_commands(add: Any) -> None:
    for command, summary in _HELP.items():
        parser = add(command, summary)
        parser.add_argument("path", type=Path, metavar="RUN", help="a run's work_dir")
        parser.add_argument(
            "--timeout",
            type=float,
            default=3600,
            metavar="SECONDS",
            help="how long to wait for the job's answer; default: %(default)g",
        )
        parser.set_defaults(run=partial(_ask, command))


def _ask(command: str, options: argparse.Namespace) -> int:
    folder, name = options.path, os.urandom(4).hex()
    if (status := status_of(folder)) is None:
        raise HookcoreError(f"No run is alive in {folder}.")
    request, answer = (
        request_path(folder, status["token"], name, command),
        answer_path(folder, name),
    )
    deadline = time.monotonic() + options.timeout
    request.touch()
    try:
        while True:
            is_alive = (status_of(folder) or {}).get("token") == status["token"]
            with suppress(
                FileNotFoundError, ValueError, KeyError, TypeError
            ):  # not yet written, or not yet whole
                reply = json.loads(answer.read_bytes())
                answer.unlink()
                print(reply["text"])
                return int(not reply["is done"])
            if not is_alive:
                raise HookcoreError(f"The run in {folder} has ended without an answer.")
            if time.monotonic() > deadline:
                fate = "is withdrawn" if request.exists() else "has been taken, and will be served"
                raise HookcoreError(f"No answer within {options.timeout:g} s. The request {fate}.")
            time.sleep(0.05)
    finally:
        request.unlink(missing_ok=True)
