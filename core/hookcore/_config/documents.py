"""Reading a YAML, JSON or TOML file as data, within limits."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hookcore._config.faults import DEEPEST, TOO_DEEP, invalid
from hookcore._contracts.errors import ConfigError

MOST_BYTES = 2**20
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
        _check_depth(document, 0)
    return document


def _decoded(raw: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeError as error:
        raise ConfigError(f"Cannot decode it: {error}. Save the file as UTF-8.") from None


def _check_depth(value: Any, depth: int) -> None:
    if isinstance(value, dict | list):
        if depth == DEEPEST:
            raise ConfigError(TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _yaml(text: str) -> Any:
    from hookcore._config.yaml_tree import parse

    return parse(text)


def _json(text: str) -> Any:
    from hookcore._config.json_tree import parse

    return parse(text)


def _toml(text: str) -> Any:
    import tomllib

    if re.search(_LONG_DOTTED_KEY, text):  # tomllib takes quadratic time over such a key
        raise ConfigError(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        hint = " A key is a duplicate: remove one." if "overwrite" in str(error) else ""
        raise invalid("TOML", text, str(error), hint) from None
