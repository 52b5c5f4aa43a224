"""The exceptions and the warning that hookcore raises."""

import difflib
import math
import numbers
import re
import sys
import warnings
from collections.abc import Iterable


class HookcoreError(Exception):
    """Base class of hookcore's errors."""

    def __str__(self) -> str:
        return printable(Exception.__str__(self))


class ConfigError(HookcoreError, ValueError):
    """An argument, a hook or the data cannot be used as given."""


class UnsupportedError(ConfigError):
    """This backend or device cannot do what was asked, though another can."""


class CheckpointError(HookcoreError):
    """A checkpoint cannot be written or loaded."""


class NonFiniteError(HookcoreError, FloatingPointError):
    """The loss or the weights became NaN or infinite at `step`."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class Preempted(SystemExit):
    """The run saved and ended because of a signal. Uncaught, it exits with code 143."""

    def __init__(self, code: int = 143) -> None:
        super().__init__(code)


class HookcoreWarning(UserWarning):
    """The run continues, but may not behave as you expect."""


_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def is_pruning(error: BaseException) -> bool:
    """Whether it is Optuna's way to end a trial early, which is no failure."""
    return isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ()))


def printable(text: str) -> str:
    """`text` with an escape for each character that a terminal would obey, but for line breaks."""
    return _CONTROL.sub(lambda it: ascii(it[0])[1:-1], text)


def warn(message: str) -> None:
    warnings.warn(printable(message), HookcoreWarning, stacklevel=2)


def nowhere_to_write(name: str, option: str | None = None) -> ConfigError:
    """The error for a hook that needs a `work_dir`, or else its own `option`, and has neither."""
    own = f", give the hook a {option}," if option else ","
    return ConfigError(
        f"{name} has nowhere to write. Give the trainer a work_dir{own} or leave the hook out."
    )


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the nearest of `known`, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def abridge(names: Iterable[str], limit: int = 5) -> str:
    """List the first few of `names` for a message."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest


def whole_number(what: str, value: object, *, minimum: int = 1) -> int:
    """Return `value` as an int, or raise a `ConfigError` that names `what`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{what} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def real_number(
    what: str,
    value: object,
    *,
    minimum: float = -math.inf,
    above: float = -math.inf,
    maximum: float = math.inf,
    below: float = math.inf,
) -> float:
    """Return `value` as a finite float within the bounds, or raise a `ConfigError`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if minimum <= number <= maximum and above < number < below:
            return number
    limits = {"at least": minimum, "above": above, "at most": maximum, "below": below}
    bounds = " and".join(f" {word} {at:g}" for word, at in limits.items() if math.isfinite(at))
    raise ConfigError(f"{what} must be a finite number{bounds}, not {value!r}.")


def one_of(what: str, value: object, choices: Iterable[str]) -> str:
    """Return `value` if it is among `choices`, or raise a `ConfigError` that lists them."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
