"""Finding the scenarios, and running one."""

import importlib
import logging
import pkgutil
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from hookcore import HookcoreWarning, UnsupportedError
from hookcore.conformance._kit import Kit, NotTested
from hookcore.hosts import Concern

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


PASS, FAIL = "pass", "fail"
REFUSED, NOT_APPLICABLE, NOT_TESTED = "refused", "not applicable", "not tested"
PARTS = ("hook_contract", "own_loop")
"""What a hook may rely on in any loop, and what hookcore's own loop does."""


class Outcome(NamedTuple):
    status: str
    """ "pass" or "fail"; "refused" if the backend raised `UnsupportedError`; "not applicable" if
    a host owns the scenario's subject; "not tested" if the kit cannot set it up."""
    detail: str = ""


class Scenario:
    """A function of a kit and an empty folder, which raises if the backend misbehaves.

    One of hookcore's own loop is about `concerns` that a host may keep for itself.
    """

    def __init__(
        self, function: Callable[[Kit, Path], None], concerns: tuple[str, ...] = ()
    ) -> None:
        self._function, self.concerns = function, concerns
        self.part, self.group = function.__module__.split(".")[-2:]
        self.name = f"{self.group}.{function.__name__}"

    def run(self, kit: Kit) -> Outcome:
        for concern in self.concerns:
            if concern in kit.host_owns:
                return Outcome(NOT_APPLICABLE, f"The host owns the {concern}.")
        for key in (self.name, *self.concerns):
            if key in kit.untested:
                return Outcome(NOT_TESTED, kit.untested[key])
        if outcome := kit.run_apart(self.name):
            return Outcome(*outcome)
        try:
            with tempfile.TemporaryDirectory() as folder, quiet_logs(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", HookcoreWarning)
                self._function(kit, Path(folder))
        except UnsupportedError as refusal:
            return Outcome(REFUSED, str(refusal))
        except NotTested as reason:
            return Outcome(NOT_TESTED, str(reason))
        except Exception:
            return Outcome(FAIL, traceback.format_exc())
        return Outcome(PASS)


def scenario(function: Callable[[Kit, Path], None]) -> Scenario:
    """Marks one that holds in any loop."""
    return Scenario(function)


def about(*concerns: str) -> Callable[[Callable[[Kit, Path], None]], Scenario]:
    """Marks one about what hookcore's own loop does with these `Concern`s."""
    return lambda function: Scenario(function, tuple(map(Concern, concerns)))


def all_scenarios() -> list[Scenario]:
    found: dict[str, Scenario] = {}
    for package in (f"{_PACKAGE}.{it}" for it in PARTS):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            members = vars(importlib.import_module(f"{package}.{module.name}")).values()
            found |= {it.name: it for it in members if isinstance(it, Scenario)}
    return list(found.values())
