"""Writes api.md from the signatures and docstrings of the public names."""

import enum
import importlib
import inspect
import os
from pathlib import Path

from hookcore.engine import Engine

MODULES = [
    "hookcore",
    "hookcore.hooks",
    "hookcore.schedules",
    "hookcore.checks",
    "hookcore.tools",
    "hookcore.backends.torch",
    "hookcore.backends.torch.lightning",
    "hookcore.backends.torch.transformers",
    "hookcore.backends.paddle",
    "hookcore.backends.jax",
    "hookcore.backends.keras",
    "hookcore.conformance",
    "hookcore.hosts",
]
INTRODUCTION = """# API reference

The public names; `make api` writes this page from the source. `help()` gives each one's whole text,
and `hookcore hooks NAME` a hook's options. The trainer's counters are in
[hook-reference.md](hook-reference.md), `hookcore.compat` is in [migration.md](migration.md), and
`hookcore.engine` in [architecture.md](architecture.md).
"""


def signature(thing):
    if not callable(thing) or (
        inspect.isclass(thing) and issubclass(thing, BaseException | enum.Enum)
    ):
        return ""
    try:
        found = inspect.signature(thing)
    except ValueError:
        return ""
    bare = [
        it.replace(annotation=it.empty) for it in found.parameters.values() if it.name != "self"
    ]
    return str(inspect.Signature(bare))


def entry(name, thing, indent=""):
    summary = " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())
    return f"{indent}- `{name}{signature(thing)}`{summary and ': '}{summary}"


def members(kind, shown):
    """The methods and properties of `kind` that no class above it in this page has."""
    owners = [it for it in reversed(kind.__mro__) if it.__module__.startswith("hookcore")]
    inherited = {name for it in owners if it in shown for name in dir(it)}
    names = dict.fromkeys(name for owner in owners for name in vars(owner))
    for name in names:
        member = inspect.getattr_static(kind, name)
        is_public = not name.startswith("_") and name not in inherited
        if is_public and (inspect.isfunction(member) or isinstance(member, property)):
            yield entry(name, member, "  ")


def reference():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    lines, shown = [INTRODUCTION], set()
    for module in map(importlib.import_module, MODULES):
        lines.append(f"## {module.__name__}\n")
        things = {name: getattr(module, name) for name in module.__all__}
        classes = {it for it in things.values() if inspect.isclass(it)}
        shown |= classes
        for name, thing in things.items():
            if inspect.isclass(thing) and Engine in thing.__mro__:  # for a host's `make_engine`
                lines.append(f"- `{name}{signature(thing)}`: This backend's `Engine`.")
                continue
            lines.append(entry(name, thing))
            if not inspect.isfunction(thing):
                kind = thing if inspect.isclass(thing) else type(thing)
                lines += members(kind, shown - {kind})
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference())
