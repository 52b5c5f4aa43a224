"""Names, numbers and truth values as people type them."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from hookcore._contracts.errors import ConfigError

_WHOLE = re.compile(r"[-+]?[0-9]+(_[0-9]+)*|0x[0-9a-f]+|0o[0-7]+")
_REAL = re.compile(r"[-+]?([0-9][0-9_]*+(\.[0-9_]*+)?|\.[0-9][0-9_]*+)(e[-+]?[0-9]+)?")
_SPECIAL = re.compile(r"[-+]?\.(inf|nan)")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = ("", "~", "null", "Null", "NULL", "None")


class Unquoted(str):
    """A YAML scalar without quotes. What it means is left to the option that takes it."""


def number_in(text: str) -> float | None:
    """The number that `text` spells, if any. A leading zero does not make it octal."""
    text = text.strip().lower()
    try:
        if _WHOLE.fullmatch(text):
            return int(text, 0 if text.startswith(("0x", "0o")) else 10)
        if _SPECIAL.fullmatch(text):
            return float(text.replace(".", ""))
        return float(text) if _REAL.fullmatch(text) else None
    except ValueError:
        return None


def truth_in(text: str) -> bool | None:
    return _TRUTHS.get(text.strip().lower())


def is_blank(value: object) -> bool:
    """Whether nothing was written, as in `keep:`. An explicit null is not blank."""
    return isinstance(value, Unquoted) and not value


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip() or (isinstance(value, Unquoted) and value in NULLS)
    return value is None or (isinstance(value, Mapping | list) and not value)


def plain(value: Any) -> Any:
    """`value` with each unquoted scalar read by its looks, where no type says better."""
    if isinstance(value, Unquoted):
        readings = (truth_in(value), number_in(value), None if value in NULLS else str(value))
        return next((it for it in readings if it is not None), None)
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if type(value) is list else value


def folded(name: object) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", str(name))).casefold()


def match(name: object, known: Iterable[str]) -> str | None:
    """The one of `known` that is `name`, but for letter case, spaces, `_` and `-`."""
    known = list(known)
    if name in known:
        return str(name)
    alike = [it for it in known if folded(it) == folded(name)]
    return alike[0] if len(alike) == 1 else None


def unknown(what: str, name: object, known: Iterable[str]) -> ConfigError:
    """The error for a name that is not among `known`, with the nearest match."""
    by_folded = {folded(it): it for it in known}
    nearest = difflib.get_close_matches(folded(name)[:100], by_folded, n=1)
    hint = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    choices = ", ".join(by_folded.values()) or "none"
    return ConfigError(f"There is no {what} {str(name)!r:.100}.{hint} There are: {choices}.")


def lookup(mapping: Mapping[Any, Any], name: str) -> Any:
    """The key of `mapping` that spells `name`, or None."""
    keys = [key for key in mapping if folded(key) == folded(name)]
    if len(keys) > 1:
        raise ConfigError(f"{keys[0]!r} and {keys[1]!r} are the same key, given twice. Remove one.")
    return keys[0] if keys else None
