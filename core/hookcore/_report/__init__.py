"""One HTML page about one or more runs, made from their folders alone."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from hookcore import ConfigError
from hookcore._contracts.refusals import missing_framework
from hookcore.checks import real_number
from hookcore.tools import replacing


def write_report(folders: Sequence[Path], output: Path, media_mb: float) -> None:
    real_number("--media-mb", media_mb, minimum=0)
    output = output.expanduser()
    if output.is_dir():
        raise ConfigError(f"{output} is a folder. Name a file, such as {output / 'report.html'}.")
    from hookcore._report.runs import read_runs

    runs = read_runs(folders)
    content = _page()(runs, int(media_mb * 1e6)).encode(errors="backslashreplace")
    if output.is_symlink() or (output.exists() and not output.is_file()):
        output.write_bytes(content)  # a link or a pipe must not be replaced
        return
    with replacing(output, f".{output.name}.{os.getpid()}") as draft:  # a browser may be reading
        draft.write_bytes(content)


def _page() -> Callable[..., str]:
    try:
        from hookcore._report.page import page
    except ModuleNotFoundError as error:
        raise missing_framework("plots", error) from error
    return page
