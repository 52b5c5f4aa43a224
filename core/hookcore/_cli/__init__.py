"""The `hookcore` command. Each module here adds its subcommands with `add_commands`."""

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TextIO

from hookcore import HookcoreError, __version__
from hookcore.checks import printable


class _AsText(io.TextIOBase):
    """What a run's files hold may be any text."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"  # a pipe on Windows has a narrow one
        self._stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        if not self._stream.closed:
            self._stream.flush()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hookcore",
        description="Inspect, compare and control training runs, and list the available hooks.",
    )
    parser.add_argument("--version", action="version", version=f"hookcore {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}").add_commands(add)
    options = parser.parse_args(arguments)
    try:
        with redirect_stdout(_AsText(sys.stdout)):
            return int(options.run(options) or 0)
    except BrokenPipeError:  # as in `hookcore inspect run | head`
        return 1
    except (HookcoreError, OSError, ModuleNotFoundError) as error:
        print(printable(f"hookcore: {error}"), file=sys.stderr)
        return 1
