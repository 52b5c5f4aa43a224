"""Finding the scenarios, and running one."""

import importlib
import logging
import pkgutil
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from hookcore import HookcoreWarning, UnsupportedError
from hookcore.conformance._kit import Kit

_PACKAGE = "hookcore.conformance.scenarios"


@contextmanager
def quiet_logs() -> Iterator[None]:
    # Importing Paddle turns on every library's INFO lines, of which orbax has many.
    levels = {log: log.level for log in map(logging.getLogger, ("hookcore", "absl"))}
    try:
        for log in levels:
            log.setLevel(logging.ERROR)
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)


class Outcome(NamedTuple):
    status: str
    """ "pass", "fail", or "refused" if the backend raised `UnsupportedError`."""
    detail: str = ""


class Scenario:
    """A function of a kit and an empty folder, which raises if the backend misbehaves."""

    def __init__(self, function: Callable[[Kit, Path], None]) -> None:
        self._function = function
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def run(self, kit: Kit) -> Outcome:
        for pattern, reason in kit.out_of_scope.items():
            if fnmatchcase(self.name, pattern):
                return Outcome("refused", reason)
        try:
            with tempfile.TemporaryDirectory() as folder, quiet_logs(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", HookcoreWarning)
                self._function(kit, Path(folder))
        except UnsupportedError as refusal:
            return Outcome("refused", str(refusal))
        except Exception:
            return Outcome("fail", traceback.format_exc())
        return Outcome("pass")


scenario = Scenario  # as a decorator


def all_scenarios() -> list[Scenario]:
    modules = pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__)
    return [
        member
        for module in modules
        for member in vars(importlib.import_module(f"{_PACKAGE}.{module.name}")).values()
        if isinstance(member, Scenario)
    ]
