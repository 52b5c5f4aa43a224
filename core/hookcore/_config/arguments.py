"""Turning an entry's values into a constructor's arguments."""

import numbers
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hookcore import schedules
from hookcore._config.documents import located
from hookcore._config.scalars import (
    NULLS,
    Unquoted,
    is_blank,
    is_empty,
    lookup,
    match,
    number_in,
    plain,
    truth_in,
    unknown,
)
from hookcore._config.signatures import REQUIRED, SCHEDULE, Option, signature_of
from hookcore._contracts.errors import ConfigError

Objects = Mapping[str, Any]

SCHEDULES = [name for name in schedules.__all__ if name.islower()]
_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "a text",
    "path": "a path",
    "list": "a list",
    "dict": "a mapping",
    "Every": "an interval",
    "Warmup": "a mapping such as {length: 100}",
    SCHEDULE: "a schedule such as {type: cosine}",
    "Callable": "a function, given as {ref: NAME}",
    "None": "null",
}


def split_entry(entry: object, key: str = "type") -> tuple[str, dict[Any, Any]]:
    """An entry's type and its other keys. A name alone is an entry without options."""
    if isinstance(entry, str):
        return entry.strip(), {}
    if not isinstance(entry, Mapping):
        raise ConfigError(f"An entry must be a mapping with the key {key!r}, not {entry!r:.100}.")
    found = key if key in entry else lookup(entry, key)
    if found is None or is_empty(entry[found]) or not isinstance(entry[found], str):
        keys = ", ".join(map(str, entry))
        raise ConfigError(f"It needs the key {key!r} with a name. Its keys are: {keys:.200}.")
    return entry[found].strip(), {name: it for name, it in entry.items() if name != found}


def construct(factory: Callable[..., Any], given: Mapping[Any, Any], objects: Objects) -> Any:
    """Call `factory` with `given`, each value read as its parameter's annotation says."""
    options, takes_more = signature_of(factory)
    arguments: dict[str, Any] = {}
    spellings: dict[str, object] = {}
    for key, value in given.items():
        name = match(key, options) or (str(key) if takes_more else None)
        if name is None:
            raise unknown("option", key, options)
        if spellings.setdefault(name, key) != key:
            raise ConfigError(f"{name!r} is given twice, also as {key!r}. Remove one.")
        option = options.get(name, Option(name, default=None))
        if not is_left_out(value, option):
            arguments[name] = convert(value, option, objects)
    for option in options.values():
        if option.default is REQUIRED and option.name not in arguments:
            raise ConfigError(f"The option {option.name!r} is required. {option.doc}".strip())
    try:
        return factory(**arguments)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        for name in arguments.keys() - options.keys():
            if f"argument {name!r}" in str(error):
                raise unknown("option", name, options) from error
        raise ConfigError(f"{type(error).__name__}: {error}") from error


def is_left_out(value: object, option: Option) -> bool:
    """Whether `value` is an empty entry, which stands for the default."""
    if is_blank(value):
        return True
    if not is_empty(value) or not _is_typed(option):
        return False
    if value is None or isinstance(value, Unquoted):
        return "None" not in option.kinds
    is_text = "str" in option.kinds and not option.kinds & {"int", "float"}
    return isinstance(value, str) and not is_text


def convert(value: Any, option: Option, objects: Objects) -> Any:
    kinds = option.kinds
    if isinstance(value, dict) and len(value) == 1 and (key := lookup(value, "ref")):
        if str(value[key]) not in objects:
            problem = unknown("object", value[key], objects)
            raise ConfigError(f"{option.name}: {problem} Pass it in build_hooks(objects=...).")
        return objects[str(value[key])]
    if isinstance(value, Unquoted) and value in NULLS:
        value = None
    if isinstance(value, str):
        value = _from_text(value, option)
    if SCHEDULE in kinds and isinstance(value, str | dict):
        with located(option.name):
            name, given = split_entry(value)
            if (found := match(name, SCHEDULES)) is None:
                raise unknown("schedule", name, SCHEDULES)
            return construct(getattr(schedules, found), given, objects)
    if "Warmup" in kinds and isinstance(value, dict):
        with located(option.name):
            name, given = split_entry(value) if lookup(value, "type") else ("Warmup", value)
            if match(name, ["Warmup"]) is None:
                raise ConfigError(f"Its type can only be Warmup. Did you mean mode: {name}?")
            return construct(schedules.Warmup, given, objects)
    if "list" in kinds and isinstance(value, list):
        item = Option(option.name, frozenset(it[2:] for it in kinds if it.startswith("[]")))
        return [convert(it, item, objects) for it in value if not is_blank(it)]
    return _fitted(plain(value), option)


def _is_typed(option: Option) -> bool:
    own = {kind for kind in option.kinds if not kind.startswith("[]")}
    return bool(own) and own <= _WORDS.keys()


def _from_text(text: str, option: Option) -> Any:
    kinds, number, truth = option.kinds, number_in(text), truth_in(text)
    is_numeric, is_text = bool(kinds & {"int", "float"}), bool(kinds & {"str", "path"})
    if is_numeric and number is not None:
        return int(number) if "float" not in kinds and number % 1 == 0 else number
    if "bool" in kinds and (truth is not None or number in (0, 1)):
        return bool(truth or number)
    may_be_null = "None" in kinds and (is_numeric or not is_text) and _is_typed(option)
    if may_be_null and text.strip().lower() in ("none", "null"):
        return None
    if not is_text:
        return text
    if isinstance(text, Unquoted) and text.startswith(("\u201c", "\u2018", "\u201e")):
        raise ConfigError(f"{option.name} has typographic quotes: {text}. Use straight ones.")
    return match(text, option.choices) or str(text)


def _fitted(value: Any, option: Option) -> Any:
    """Check plain data against the annotation. Other objects are the constructor's business."""
    kinds = option.kinds
    if not _is_typed(option) or (value is None and "None" in kinds):
        return value
    if isinstance(value, bool):
        if "bool" in kinds:
            return value
    elif isinstance(value, numbers.Real):
        if "int" in kinds and (isinstance(value, int) or float(value).is_integer()):
            return value if isinstance(value, int) or "float" in kinds else int(float(value))
        if "float" in kinds:
            return value
        if "bool" in kinds and value in (0, 1):
            return bool(value)
        if "str" in kinds and "int" not in kinds:
            return str(value)
    elif isinstance(value, str):
        if "str" in kinds or "Every" in kinds:
            return value
        if "path" in kinds:
            return Path(value)
        if "[]str" in kinds:
            return [value]
    elif (value is not None and type(value) not in (list, dict)) or type(value).__name__ in kinds:
        return value
    wanted = " or ".join(words for kind, words in _WORDS.items() if kind in kinds)
    has_comma = isinstance(value, str) and "," in value and kinds & {"int", "float"}
    hint = " Write numbers without commas, as in 1000 or 0.5." if has_comma else ""
    raise ConfigError(f"{option.name} must be {wanted}, not {value!r:.100}.{hint}")
