"""The Python values that a function reads from outside, which tracing turns into constants."""

from __future__ import annotations

import inspect
import numbers
import operator
import os
import site
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from hookcore import BaseTrainer

_LIBRARIES = tuple(
    os.path.join(it, "") for it in (sysconfig.get_path("stdlib"), *site.getsitepackages())
)
_OF_THE_TRAINER = (
    "step",
    "iter",
    "epoch",
    "inner_iter",
    "finished_epochs",
    "total_iters",
    "values",
)
_PLAIN = (numbers.Number, np.generic, str, type(None))
_DEEPEST, _FEW, _MOST_KEYS = 8, 16, 4096
_GONE = object()


class Capture(NamedTuple):
    name: str
    read: Callable[[], Any]
    seen: Any
    contents: bytes | None
    """Of a small NumPy array, which may be changed in place."""

    def has_changed(self) -> bool:
        try:
            now = self.read()
        except (LookupError, AttributeError, ValueError):
            return False
        if now is self.seen:
            return self.contents is not None and now.tobytes() != self.contents
        return not (type(now) is type(self.seen) and isinstance(now, _PLAIN) and now == self.seen)


class Survey:
    """Follows the user's own code, and in it only the keys and attributes that it names."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.captures: list[Capture] = []
        self.compiled: list[Any] = []
        """The user's jitted functions, which have traces of their own."""
        self._visited: dict[tuple[int, frozenset[Any]], Any] = {}
        for root in roots:
            self._visit(root, "self", frozenset(), 0)

    def _visit(self, thing: Any, name: str, words: frozenset[Any], depth: int) -> None:
        if depth > _DEEPEST or (id(thing), words) in self._visited:
            return
        self._visited[id(thing), words] = thing
        # Looking must not break a function that works: a proxy or a closed file may raise anything.
        with suppress(Exception):
            self._look_into(thing, name, words, depth)

    def _look_into(self, thing: Any, name: str, words: frozenset[Any], depth: int) -> None:
        if isinstance(thing, FunctionType):
            self._function(thing, depth)
        elif isinstance(thing, MethodType):
            self._visit(thing.__func__, name, words, depth)
            self._visit(thing.__self__, "self", _words_of(thing), depth + 1)
        elif isinstance(thing, partial):
            self._visit(thing.func, name, words, depth)
            for key, item in (*enumerate(thing.args), *thing.keywords.items()):
                self._visit(item, str(key), _words_of(thing.func), depth + 1)
        elif hasattr(kind := type(thing), "clear_cache") and hasattr(thing, "__wrapped__"):
            self.compiled.append(thing)
            self._visit(thing.__wrapped__, name, words, depth)
        elif isinstance(thing, list | tuple):
            is_small = len(thing) <= _FEW
            places = [it for it in words if type(it) is int and -len(thing) <= it < len(thing)]
            self._items(thing, range(len(thing)) if is_small else places, name, words, depth)
            if hasattr(thing, "_fields") and not is_small:
                self._object(thing, name, words, depth)
        elif not isinstance(thing, (*_PLAIN, np.ndarray, jax.Array, nnx.Variable)):
            if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # a config class, too
                keys = list(islice(thing.keys(), _MOST_KEYS))
                named = [it for it in keys if it in words]
                # If the code names none, the key is in a variable.
                self._items(
                    thing, keys if not named and len(keys) <= _FEW else named, name, words, depth
                )
            self._object(thing, name, words, depth)

    def _items(
        self, thing: Any, keys: Iterable[Any], name: str, words: frozenset[Any], depth: int
    ) -> None:
        for key in keys:
            self._follow(f"{name}[{key!r}]", partial(operator.getitem, thing, key), words, depth)

    def _function(self, function: FunctionType, depth: int) -> None:
        code, words = function.__code__, _words_of(function)
        if _is_library(code.co_filename):
            if hasattr(function, "__wrapped__"):
                self._visit(function.__wrapped__, "", words, depth + 1)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, partial(getattr, cell, "cell_contents"), words, depth)
        for name in words & function.__globals__.keys():
            self._follow(name, partial(operator.getitem, function.__globals__, name), words, depth)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default, "a default", words, depth + 1)

    def _object(self, thing: Any, name: str, words: frozenset[Any], depth: int) -> None:
        if isinstance(thing, ModuleType) and _is_library(vars(thing).get("__file__")):
            return
        if isinstance(thing, BaseTrainer):
            for word in words.intersection(_OF_THE_TRAINER):
                self._follow(f"{name}.{word}", partial(getattr, thing, word), words, depth)
            return
        for word in {it for it in words if isinstance(it, str)} | {"__call__"}:
            found = inspect.getattr_static(thing, word, _GONE)
            if isinstance(found, property):  # its code is followed, but not run
                found = found.fget
            if isinstance(found, FunctionType):
                self._visit(MethodType(found, thing), name, words, depth + 1)
            elif isinstance(found, MemberDescriptorType) or not (
                found is _GONE or hasattr(type(found), "__set__") or inspect.isroutine(found)
            ):
                self._follow(f"{name}.{word}", partial(getattr, thing, word), words, depth)

    def _follow(
        self, name: str, read: Callable[[], Any], words: frozenset[Any], depth: int
    ) -> None:
        with suppress(LookupError, AttributeError, ValueError):  # not assigned yet
            value = read()
            if not isinstance(value, ModuleType | type | FunctionType | MethodType):
                is_small = isinstance(value, np.ndarray) and value.size <= _FEW
                self.captures.append(
                    Capture(name, read, value, value.tobytes() if is_small else None)
                )
            self._visit(value, name, words, depth + 1)


def _is_library(filename: str | None) -> bool:
    return filename is None or filename.startswith((*_LIBRARIES, "<frozen"))


def _words_of(function: Any) -> frozenset[Any]:
    """The names, and the constants that could be keys, in a function of the user's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frozenset(_words(code) if code and not _is_library(code.co_filename) else ())


def _words(code: CodeType) -> Iterator[Any]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str | int):
            yield constant
