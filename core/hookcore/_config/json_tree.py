"""JSON as editors allow it, with comments and trailing commas."""

import re
from typing import Any

import rapidjson

from hookcore._config.faults import duplicate, invalid
from hookcore._contracts.errors import ConfigError


class _Decoder(rapidjson.Decoder):
    def start_object(self) -> list[tuple[str, Any]]:
        return []  # a dict would hide a key that is given twice

    def end_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise ConfigError(duplicate(key))
            mapping[key] = value
        return mapping


def parse(text: str) -> Any:
    try:
        return _Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except ConfigError:
        raise
    except ValueError as error:
        problem = str(error)
    if found := re.match(r"Parse error at offset (\d+)", problem):  # in bytes
        lines = text.encode()[: int(found[1])].decode(errors="ignore").split("\n")
        problem = f"line {len(lines)}, column {len(lines[-1]) + 1}{problem[found.end() :]}"
    raise invalid("JSON", text, problem)
