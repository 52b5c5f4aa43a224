"""The order in which hooks run."""

import enum
import math
import numbers

from hookcore._contracts.errors import ConfigError


class Priority(enum.IntEnum):
    """Named priorities. Hooks with lower values run first, and any number is allowed."""

    HIGHEST = 0
    VERY_HIGH = 10
    HIGH = 30
    ABOVE_NORMAL = 40
    NORMAL = 50
    BELOW_NORMAL = 60
    LOW = 70
    VERY_LOW = 90
    LOWEST = 100


def priority_value(priority: object, owner: str) -> float:
    """Turn a number, a `Priority` or its name in any letter case into a number."""
    if isinstance(priority, str) and priority.upper() in Priority.__members__:
        return float(Priority[priority.upper()])
    is_number = isinstance(priority, numbers.Real) and not isinstance(priority, bool)
    if is_number and math.isfinite(value := float(priority)):  # type: ignore[arg-type]
        return value
    raise ConfigError(
        f"{owner} has priority {priority!r}. Give a number or one of "
        f"{', '.join(Priority.__members__)}."
    )


def priority_label(value: float) -> str:
    names = {float(level): f" {level.name}" for level in Priority}
    return f"{value:g}{names.get(value, '')}"
