"""Reading a YAML, JSON or TOML file as data, within limits."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hookcore._contracts.errors import ConfigError

MOST_BYTES = 2**20
DEEPEST = 32
TOO_DEEP = f"It is nested more than {DEEPEST} levels deep. Flatten it."

_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BEFORE_VALUE = r'(?m)^[ \xa0-]*+(?:"?[\w-]++"?[ \xa0]*+[:=][ \xa0]*+)?'
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_LONG_DOTTED_KEY = rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{DEEPEST}}}"""


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put `where` in front of the message of a `ConfigError`."""
    try:
        yield
    except ConfigError as error:
        error.args = (f"{where}: {error}",)
        raise


def read_document(path: str | os.PathLike[str]) -> Any:
    """The file's lists, dicts and scalars. YAML's unquoted scalars are left as `Unquoted`."""
    file = Path(path).expanduser()
    parsers = {".yaml": _yaml, ".yml": _yaml, ".json": _json, ".toml": _toml}
    with located(os.fspath(path)):
        if file.suffix.lower() not in parsers:
            raise ConfigError(f"The file's name must end in one of {', '.join(parsers)}.")
        try:
            with file.open("rb") as stream:
                raw = stream.read(MOST_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"Cannot read the file: {error.strerror}.") from error
        if len(raw) > MOST_BYTES:
            raise ConfigError("The file is over 1 MiB, which is too large for a configuration.")
        text = _decoded(raw)
        if not text.strip():
            raise ConfigError("The file is empty. For no hooks, write an empty list.")
        try:
            document = parsers[file.suffix.lower()](text)
        except RecursionError:
            raise ConfigError(TOO_DEEP) from None
        _check(document, 0)
    return document


def _decoded(raw: bytes) -> str:
    encoding = next((it for mark, it in _MARKS.items() if raw.startswith(mark)), None)
    if encoding is None and b"\0" in raw[:2]:
        encoding = "utf-16-le" if raw[0] else "utf-16-be"
    # Bytes of another encoding do no harm in a comment; `_check` refuses them elsewhere.
    text = raw.decode(encoding or "utf-8", "replace").lstrip("\ufeff").rstrip("\x1a\0")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Text that is pasted from a web page has no-break spaces, and may have its fence.
    text = re.sub(_BEFORE_VALUE, lambda lead: lead[0].replace("\xa0", " "), text)
    fenced = re.fullmatch(r"(?s)```\w*(\n.*\n)```", text.rstrip())
    return fenced[1] if fenced else text


def _check(value: Any, depth: int) -> None:
    if isinstance(value, str) and "\ufffd" in value:
        raise ConfigError(f"{value!r:.100} is not in UTF-8 or UTF-16. Save the file as UTF-8.")
    if isinstance(value, dict | list):
        if depth == DEEPEST:
            raise ConfigError(TOO_DEEP)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(item, depth + 1)


def _yaml(text: str) -> Any:
    from hookcore._config.yaml_tree import parse

    return parse(text)


def _json(text: str) -> Any:
    # Editors allow comments and trailing commas. Blanking them keeps the positions in errors.
    for extra in (r"//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)", r",(?=\s*+[\]}])"):
        text = re.sub(
            f"({_JSON_STRING})|{extra}", lambda it: it[1] or re.sub(".", " ", it[0]), text
        )
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"It is not valid JSON: {error}.") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ConfigError(f"The key {key!r} is a duplicate: it is given twice. Remove one.")
        mapping[key] = value
    return mapping


def _toml(text: str) -> Any:
    import tomllib

    if re.search(_LONG_DOTTED_KEY, text):  # tomllib takes quadratic time over such a key
        raise ConfigError(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        hint = " A key is a duplicate: remove one." if "overwrite" in str(error) else ""
        raise ConfigError(f"It is not valid TOML: {error}.{hint}") from None
