"""One HTML page about one or more runs, made from their folders alone."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hookcore import ConfigError
from hookcore._contracts.refusals import missing_framework
from hookcore.checks import real_number
from hookcore.tools import replacing

_SECONDS_BETWEEN_LOOKS = 1.0


def write_report(folders: Sequence[Path], output: Path, media_mb: float) -> None:
    _, write = _prepare(folders, output, media_mb)
    write(is_watched=False)


def watch_report(
    folders: Sequence[Path], output: Path, media_mb: float, on_first: Callable[[], None]
) -> None:
    """Write the page again whenever a run has changed, until Ctrl-C."""
    runs, write = _prepare(folders, output, media_mb)
    shown = None
    with suppress(KeyboardInterrupt):
        while True:
            began = time.monotonic()
            if (now := [(it.last_step, it.status, it.attempts, it.events) for it in runs]) != shown:
                write(is_watched=True)
                if shown is None:
                    on_first()
                shown = now
            # Drawing takes a fifth of a core at the most.
            time.sleep(max(_SECONDS_BETWEEN_LOOKS, 4 * (time.monotonic() - began)))
            for run in runs:
                run.refresh()
    write(is_watched=False, keeps_place=True)


def _prepare(
    folders: Sequence[Path], output: Path, media_mb: float
) -> tuple[list[Any], Callable[..., None]]:
    real_number("--media-mb", media_mb, minimum=0)
    output = output.expanduser()
    if output.is_dir():
        raise ConfigError(f"{output} is a folder. Name a file, such as {output / 'report.html'}.")
    from hookcore._report.runs import read_runs

    runs = read_runs(folders)
    try:
        from hookcore._report.page import page
    except ModuleNotFoundError as error:
        raise missing_framework("plots", error) from error

    def write(**options: bool) -> None:
        content = page(runs, int(media_mb * 1e6), **options).encode(errors="backslashreplace")
        if output.is_symlink() or (output.exists() and not output.is_file()):
            output.write_bytes(content)  # a link or a pipe must not be replaced
            return
        with replacing(output, f".{output.name}.{os.getpid()}") as draft:  # it may be being read
            draft.write_bytes(content)

    return runs, write
