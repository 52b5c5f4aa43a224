"""A hook's YAML template, made from its constructor so that the two cannot differ."""

import enum
import math
import re
import textwrap
from pathlib import PurePath
from typing import Any

import yaml

from hookcore._config.scalars import Unquoted, plain
from hookcore._config.signatures import REQUIRED, SCHEDULE, Option, signature_of, summary_of
from hookcore._hook.every import Every
from hookcore._hook.monitor import MonitorHook

_EXAMPLES = {"int": 1, "float": 1.0, "bool": False, "list": [], "dict": {}}


def template(name: str, kind: type) -> str:
    options = signature_of(kind).options
    # A mode is None by default only so that leaving it out gets a helpful error.
    needs_mode = issubclass(kind, MonitorHook) and "mode" in options and "monitor" in options
    if needs_mode and options["monitor"].default is REQUIRED and options["mode"].default is None:
        options["mode"] = options["mode"]._replace(default=REQUIRED)
    lines = [*comment(summary_of(kind), ""), f"- type: {as_yaml(name)}"]
    for option in options.values():
        is_required = option.default is REQUIRED
        lines += comment(f"{'Required. ' if is_required else ''}{option.doc}", "  ")
        value = as_yaml(_example(option) if is_required else option.default)
        # A default that a file cannot spell is kept by leaving the option empty.
        lines.append(f"  {option.name}: {value or ''}".rstrip())
    return "\n".join(lines) + "\n"


def comment(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, 96, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")


def as_yaml(value: Any) -> str | None:
    """`value` on one line, or None if it is not plain data."""
    if isinstance(value, enum.IntEnum):
        value = int(value)
    elif isinstance(value, Every | PurePath):
        value = str(value)
    try:
        listed = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, width=math.inf)
    except yaml.YAMLError:
        return None
    return None if "!!" in listed and not isinstance(value, str) else listed.strip()[1:-1]


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        # YAML 1.1 would leave a text such as 1e-3 unquoted, and it would come back as a number.
        needs_quotes = plain(Unquoted(data)) != data or not data.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", data, '"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def _example(option: Option) -> Any:
    if "str" in option.kinds and "int" not in option.kinds:
        quoted = re.findall(r'"([^"]+)"', option.doc)
        return next(iter([*option.choices, *quoted, option.name]))
    if SCHEDULE in option.kinds:
        return {"type": "cosine"}
    simple = [example for kind, example in _EXAMPLES.items() if kind in option.kinds]
    return simple[0] if simple else {"ref": option.name}
