"""The public names and signatures as data, and what in them a later version has broken.

With a release on the path, `python tests/api/surface.py > tests/api/release_X.jsonl` records it.
A record is never made again: programs were written against it.
"""

import enum
import importlib
import inspect
import json
import re
from inspect import Parameter

MODULES = [
    "hookcore",
    "hookcore.hooks",
    "hookcore.schedules",
    "hookcore.checks",
    "hookcore.engine",
    "hookcore.compat.cpu",
    "hookcore.compat.modelscope",
    "hookcore.compat.scepter",
    "hookcore.backends.torch",
    "hookcore.backends.paddle",
    "hookcore.backends.jax",
    "hookcore.conformance",
]
SPECIAL = {f"__{it}__" for it in ("call", "contains", "enter", "exit", "getitem", "iter", "len")}


def parameters(function):
    """Each as [name, how it may be given, default], where a required one has no default."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # that of a built-in base
        return None
    return [
        [it.name, it.kind.name.lower()]
        + ([] if it.default is Parameter.empty else [re.sub(r" at 0x\w+", "", repr(it.default))])
        for it in found
    ]


def member_facts(member):
    if isinstance(member, property):
        return {"settable": member.fset is not None}
    if isinstance(member, enum.Enum):
        return {"value": repr(member.value)}
    if isinstance(member, staticmethod | classmethod):
        return {"bound": type(member).__name__, "parameters": parameters(member.__func__)}
    return {"parameters": parameters(member)} if inspect.isfunction(member) else {}


def describe(things, built=()):
    """Facts by name about `things` and their members, with the attributes of `built` objects."""
    surface = {}
    classes = {name: it for name, it in things.items() if inspect.isclass(it)}
    for name, thing in things.items():
        surface[name] = facts = {}
        if inspect.isfunction(thing):
            facts["parameters"] = parameters(thing)
            continue
        kind = classes.get(name, type(thing))
        if name in classes:
            if not issubclass(kind, enum.Enum):  # whose signature is Python's
                facts["parameters"] = parameters(kind)
            facts["abstract"] = sorted(getattr(kind, "__abstractmethods__", ()))
            facts["bases"] = [it for it in classes if classes[it] in kind.__mro__[1:]] + [
                it.__name__ for it in kind.__mro__[1:-1] if it.__module__ == "builtins"
            ]
        members = {}
        for owner in reversed(kind.__mro__):
            if owner.__module__.partition(".")[0] == kind.__module__.partition(".")[0]:
                members |= {key: member_facts(it) for key, it in vars(owner).items()}
        if issubclass(kind, enum.Enum):
            members = {key: member_facts(it) for key, it in kind.__members__.items()}
        for instance in (it for it in built if kind in type(it).__mro__):
            members = {key: {} for key in vars(instance)} | members
        if kind.__module__ != "builtins":
            public = (it for it in members if it in SPECIAL or not it.startswith("_"))
            surface |= {f"{name}.{it}": members[it] for it in sorted(public)}
    return surface


def current():
    from hookcore.conformance import load_kit

    built = []
    for kit in map(load_kit, ("torch", "paddle", "jax")):
        model = kit.dot([0.0])
        trainer = kit.trainer(model, kit.optimizer(model, "sgd", 0.1), lambda model, batch: 0)
        built += [trainer, trainer.metrics, trainer.drive(max_epochs=1)]
    modules = map(importlib.import_module, MODULES)
    things = {f"{it.__name__}.{name}": getattr(it, name) for it in modules for name in it.__all__}
    return describe(things, built)


def broken_calls(before, now):
    """Why a call that suited the parameters `before` may fail or mean something else `now`."""

    def positional(listed):
        return [it[0] for it in listed if it[1].startswith("positional")]

    def variable(listed):
        return {it[1] for it in listed if it[1].startswith("var")}

    old, new = ({it[0]: it for it in side if not it[1].startswith("var")} for side in (before, now))
    count = None if "var_positional" in variable(before) else len(positional(before))
    if positional(now)[:count] != positional(before):
        yield f"takes {positional(now)} by position, not {positional(before)}"
    yield from (f"has lost its {it} parameter" for it in variable(before) - variable(now))
    for name, (_, kind, *default) in old.items():
        if name not in new or new[name][1] not in (kind, "positional_or_keyword"):
            yield f"no longer takes {name} as {kind}"
        elif default and new[name][2:] != default:
            yield f"has changed the default of {name} from {default[0]}"
    yield from (f"now requires {it}" for it in new.keys() - old.keys() if not new[it][2:])


def broken(before, now):
    """What a program that was written against `before` would miss in `now`."""
    for name, old in before.items():
        if (new := now.get(name)) is None:
            yield f"{name} is gone"
            continue
        if old.get("parameters") is not None:
            if new.get("parameters") is None:
                yield f"{name} cannot be called"
            else:
                yield from (
                    f"{name} {it}" for it in broken_calls(old["parameters"], new["parameters"])
                )
        elif "abstract" not in old and "parameters" in new:
            yield f"{name} has become a method"
        if old.get("settable") and not new.get("settable", True):
            yield f"{name} cannot be set"
        for fact in ("value", "bound"):
            if fact in old and new.get(fact) != old[fact]:
                yield f"{name} is no longer {old[fact]}"
        for base in set(old.get("bases", ())) - set(new.get("bases", ())):
            yield f"{name} is no longer a {base}"
        for method in set(new.get("abstract", ())) - set(old.get("abstract", ())):
            yield f"{name} makes its subclasses define {method}"


if __name__ == "__main__":
    for entry in current().items():
        print(json.dumps(entry))
