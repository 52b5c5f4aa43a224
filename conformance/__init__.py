"""Scenarios that hold every backend to the same behaviour.

`python -m hookcore.conformance` runs them and prints a table. A backend joins with a `Kit`.
"""

from hookcore.conformance._check_hook import check_hook
from hookcore.conformance._kit import Kit, NotTested, kit_names, load_kit
from hookcore.conformance._scenario import Outcome, Scenario, all_scenarios

__all__ = [
    "Kit",
    "NotTested",
    "Outcome",
    "Scenario",
    "all_scenarios",
    "check_hook",
    "kit_names",
    "load_kit",
]
