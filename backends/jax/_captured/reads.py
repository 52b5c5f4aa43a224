"""What a function reads of its variables, by its bytecode.

An instruction that is not understood ends a path, and all that lies beyond then counts as read.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_SCOPES = {
    "LOAD_DEREF": "local",
    "LOAD_GLOBAL": "global",
    "LOAD_NAME": "global",
    "IMPORT_NAME": "module",
}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("PRECALL", "CALL")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Key(NamedTuple):
    value: Any


Path = tuple[str | Key, ...]
"""Attributes and constant keys: `.loss["kl"]` is `("loss", Key("kl"))`."""


class Read(NamedTuple):
    scope: str | None
    """Either "global", "module" or "local", which covers closures; or None for a computed value."""
    variable: str
    path: Path


@lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> tuple[Read, ...]:
    """With those of the functions that it defines."""
    reads = list(_reads(code))
    if "hasattr" in code.co_names:
        reads += [Read(None, "", (it,)) for it in code.co_consts if isinstance(it, str)]
    for inner in code.co_consts:
        for read in reads_of(inner) if isinstance(inner, CodeType) else ():
            is_its_own = read.scope == "local" and read.variable not in inner.co_freevars
            reads.append(Read(None, "", read.path) if is_its_own else read)
    return tuple(dict.fromkeys(reads))


def _reads(code: CodeType) -> Iterator[Read]:
    steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    end = 0
    for at, step in enumerate(steps):
        if "LOAD_FAST" in step.opname or step.opname in _SCOPES:
            *others, variable = step.argval if isinstance(step.argval, tuple) else [step.argval]
            yield from (Read("local", it, ()) for it in others)
            path, end = _path(steps, at + 1)
            if at and _is_len(steps[at - 1], steps[end]):
                path += ("__len__",)
            if not _only_writes(variable, steps[end : end + 4]):
                yield Read(_SCOPES.get(step.opname, "local"), variable, path)
        elif at >= end and step.opcode in dis.hasname and "STORE" not in step.opname:
            yield Read(None, "", (step.argval,))


def _path(steps: list[dis.Instruction], at: int) -> tuple[Path, int]:
    path: list[str | Key] = []
    while True:
        if steps[at].is_jump_target:  # as in `(a if b else c).name`, which may be read of another
            return tuple(path), at
        if steps[at].opname in _ATTRIBUTES:
            path.append(steps[at].argval)
            at += 1
        elif steps[at].opname in _CONSTANTS and _is_subscript(steps[at + 1]):
            path.append(Key(steps[at].argval))
            at += 2
        elif steps[at].opname in _CONSTANTS and path[-1:] == ["get"] and _ends_key(steps[at + 1]):
            return (*path[:-1], Key(steps[at].argval)), at + 1
        else:
            return tuple(path), at


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _is_len(before: dis.Instruction, after: dis.Instruction) -> bool:
    return (before.opname, before.argval) == ("LOAD_GLOBAL", "len") and after.opname in _CALLS


def _ends_key(step: dis.Instruction) -> bool:
    return step.opname in (*_CALLS, *_CONSTANTS)


def _only_writes(variable: str, following: list[dis.Instruction]) -> bool:
    """Such as `it.last = x`, `it["calls"] += 1` or `calls += 1`, as in a callback that counts."""
    names = [it.opname for it in following]
    if names[0] in _CONSTANTS and names[1] == "BINARY_OP":
        return names[2] in ("STORE_DEREF", "STORE_GLOBAL") and following[2].argval == variable
    if names[0].startswith("LOAD_"):  # a key
        return names[1] == "STORE_SUBSCR" or names[1:3] == ["COPY", "COPY"]
    return names[0] == "STORE_ATTR" or names[:2] == ["COPY", "LOAD_ATTR"]
