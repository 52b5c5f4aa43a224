"""Keeping texts that a script has given, which may be secrets, out of saved state."""

from pathlib import PurePath
from typing import Any

from hookcore._contracts.secrets import has_secret

_GIVEN = "$as the script gives it"


def without_given_text(value: Any, as_built: Any, name: object = None) -> Any:
    """`value` with a mark for each secret, and for each text that is still as it was built."""
    if isinstance(value, str | bytes | PurePath):
        is_given = type(value) is type(as_built) and value == as_built
        return _GIVEN if is_given or has_secret(name, value) else value
    return _mapped(value, as_built, lambda it, own, key: without_given_text(it, own, key or name))


def with_given_text(saved: Any, as_built: Any) -> Any:
    if isinstance(saved, str) and saved == _GIVEN:
        return as_built
    return _mapped(saved, as_built, lambda it, own, _: with_given_text(it, own))


def _mapped(value: Any, as_built: Any, function: Any) -> Any:
    if type(value) is dict:
        built = as_built if isinstance(as_built, dict) else {}
        return {key: function(it, built.get(key), key) for key, it in value.items()}
    if type(value) in (list, tuple):
        listed = dict(enumerate(as_built)) if type(as_built) is type(value) else {}
        return type(value)(function(it, listed.get(at), None) for at, it in enumerate(value))
    return value
