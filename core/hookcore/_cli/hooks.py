"""`hookcore hooks [NAME]`: the hooks that a configuration can name."""

import argparse
from typing import Any

from hookcore import ConfigError
from hookcore._config import HOOKS
from hookcore._config.signatures import summary_of


def add_commands(add: Any) -> None:
    parser = add("hooks", "List the available hooks, or print a hook's YAML template.")
    parser.add_argument("name", nargs="?", metavar="NAME", help="the hook to print a template for")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    if options.name is not None:
        print(HOOKS.template(options.name), end="")
        return
    names = HOOKS.names()
    width = max(map(len, names))
    for name in names:
        try:
            summary = summary_of(HOOKS.get(name)).partition(". ")[0].rstrip(".")
        except ConfigError as error:  # one broken plugin must not hide the rest
            summary = str(error)
        print(f"{name:<{width}}  {summary}".rstrip())
