"""The `hookcore` command. Each module here adds its subcommands with `add_commands`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from hookcore import HookcoreError, __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hookcore", description="Work with runs and hooks.")
    parser.add_argument("--version", action="version", version=f"hookcore {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}").add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except (HookcoreError, OSError, ModuleNotFoundError) as error:
        print(f"hookcore: {error}", file=sys.stderr)
        return 1
