"""Finding objects among all that other objects hold."""

from __future__ import annotations

import gc
import logging
import os
import sys
import sysconfig
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import compress
from typing import Any

from hookcore._contracts.errors import ConfigError

Links = Iterable[tuple[object, Any]]
"""What an object holds, each under the name or the index by which it does."""

LIMIT = 2_000_000
"""How many objects a search looks at one by one. Containers of plain data count as one."""

_SHORT = 256
_AT_ONCE = 2048  # so many fit into the processor's cache
_LEVELS_IN_BULK = 16
_READING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_FRAMEWORKS = {"torch", "paddle", "numpy", "builtins", "hookcore"}
_CONTAINERS = (list, tuple, dict, deque, set, frozenset)
_PLAIN: tuple[type, ...] = (str, bytes, bytearray, int, float, complex, range, type(None))
_PLAIN += (weakref.ProxyType, weakref.CallableProxyType)  # a dead one raises at any look
_SHARED = (type, types.ModuleType, logging.Logger)


def reachable(
    roots: Iterable[Any],
    is_wanted: Callable[[Any], bool],
    *,
    apart: Iterable[Any] = (),
    links: Callable[[Any], Links] | None = None,
    limit: int = LIMIT,
) -> list[tuple[str, Any]]:
    """The wanted objects that `roots` hold, however deep, each with a path such as "0.noise.rng".

    The search follows items, attributes, slots, closures, defaults, and the globals that code
    names. It does not go into arrays, loggers, trainers, the frameworks' code or what is `apart`.
    An object that several roots hold directly is listed for each. Checkpoints store the paths.

    Args:
        is_wanted: It must answer alike for all objects of one type.
        links: Follow only these, given a holder.
        limit: Raise after so many objects.
    """
    return _Search(list(roots), is_wanted, apart, links, limit).run()


def attributes_of(value: Any) -> dict[str, Any]:
    """What `value` has in its `__dict__` and its slots. No property is called."""
    return {**_dict_of(value), **dict(_slots(value))}


class _Search:
    """Breadth first through attributes and short containers, and then through the rest.

    So an object keeps its short path when a sample in a long list refers to it too.
    """

    def __init__(
        self,
        roots: list[Any],
        is_wanted: Callable[[Any], bool],
        apart: Iterable[Any],
        links: Callable[[Any], Links] | None,
        limit: int,
    ) -> None:
        self._roots, self._is_wanted, self._links, self._limit = roots, is_wanted, links, limit
        self._seen = {id(it): it for it in (*apart, *roots)}  # held, or others could get their ids
        self._waiting: deque[tuple[str, Any]] = deque()
        self._later: deque[tuple[str, Links]] = deque()
        self._found: list[tuple[str, Any]] = []
        self._count = 0
        self._is_shut = cache(_is_shut)
        self._classes: set[type] = set(_CONTAINERS)
        """Those that have been searched."""
        self._ordinary = set(self._classes)
        """Those of them that are not wanted."""

    def run(self) -> list[tuple[str, Any]]:
        for index, root in enumerate(self._roots):
            for name, value in self._links_of(str(index), root):
                if id(value) in self._seen and self._is_wanted(value):
                    self._found.append((f"{index}.{name}", value))
                self._meet(str(index), name, value)
        self._drain()
        while self._later:
            path, links = self._later.popleft()
            for name, value in links:
                self._meet(path, name, value)
                self._drain()
        return self._found

    def _drain(self) -> None:
        while self._waiting:
            path, holder = self._waiting.popleft()
            for name, value in self._links_of(path, holder):
                self._meet(path, name, value)

    def _meet(self, path: str, name: object, value: Any) -> None:
        if id(value) in self._seen or issubclass(type(value), _PLAIN):
            return
        self._count += 1
        if self._count > self._limit:
            raise ConfigError(
                f"A {type(self._roots[0]).__name__} holds more than {self._limit:,} objects that "
                f"must be searched one by one, as at {path[:100]}. Keep the samples as plain data, "
                "without a function or a random generator for each."
            )
        self._seen[id(value)] = value
        self._waiting.append((f"{path}.{name}", value))
        if self._is_wanted(value):
            self._found.append(self._waiting[-1])

    def _links_of(self, path: str, holder: Any) -> Links:
        kind: type = type(holder)
        if self._links is not None:
            return self._links(holder)
        if kind is partial:
            return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}.items()
        if kind is types.MethodType or kind is types.BuiltinMethodType:
            return {"self": holder.__self__, "func": getattr(holder, "__func__", None)}.items()
        if kind is types.FunctionType:
            self._later.append((path, _named_within(holder)))
            return _named_by(holder)
        if self._is_shut(kind):
            return ()
        of_class: Links = ()
        if kind not in self._classes:
            self._classes.add(kind)
            of_class = self._of_class(path, kind)
            if not self._is_wanted(holder):
                self._ordinary.add(kind)
        if issubclass(kind, _CONTAINERS):
            if kind not in _CONTAINERS:
                self._later.append((path, [*attributes_of(holder).items(), *of_class]))
            return self._items(path, holder)
        if hasattr(kind, "__slots__"):
            self._later.append((path, _slots(holder)))
        return [*_dict_of(holder).items(), *of_class]

    def _of_class(self, path: str, kind: type) -> Links:
        if _package(kind) in _FRAMEWORKS:
            return ()
        self._later.append((f"{path}.class", _users_members(kind)))
        members = (it for own in kind.__mro__ for it in vars(own).values())
        shared = [it for it in members if not issubclass(type(it), _PLAIN) and self._is_wanted(it)]
        return [("class", shared), *((it, getattr(kind, it)) for it in _READING if it in dir(kind))]

    def _items(self, path: str, holder: Any) -> Links:
        # As they are stored: a subclass's own iterator may load samples.
        base: Any = next(it for it in _CONTAINERS if isinstance(holder, it))
        items = list(dict.values(holder) if base is dict else base.__iter__(holder))
        if self._holds_only_data(items):
            return ()
        keys = list(dict.keys(holder)) if base is dict else range(len(items))
        self._later.append((path, self._without_data(keys, items, 0, len(items))))
        is_short = len(items) <= _SHORT and base in (list, tuple, dict)
        pairs = zip(keys, items, strict=True) if is_short else ()
        return [(key, it) for key, it in pairs if isinstance(key, str | int)]

    def _without_data(self, keys: Any, items: list[Any], start: int, end: int) -> Links:
        """Lazy, since what the first items lead to need not be searched for the others again."""
        if end - start <= _SHORT:
            for at in range(start, end):
                yield keys[at] if isinstance(keys[at], str | int) else f"#{at}", items[at]
            return
        for part in ((start, middle := (start + end) // 2), (middle, end)):
            if not self._holds_only_data(items[slice(*part)]):
                yield from self._without_data(keys, items, *part)

    def _holds_only_data(self, items: list[Any]) -> bool:
        """Whether they certainly lead to nothing new. The loops run in C, for a million samples."""
        shared: dict[int, Any] = {}
        if is_data := self._sweep(items, shared, ()):
            self._seen |= shared
        return is_data

    def _sweep(self, items: list[Any], shared: dict[int, Any], above: tuple[set[int], ...]) -> bool:
        """`shared` collects what several samples hold, such as a vocabulary, to sweep it once."""
        for start in range(0, len(items), _AT_ONCE):
            some = items[start : start + _AT_ONCE]
            kinds = set(map(type, some))
            if not (open_kinds := {it for it in kinds if not self._is_shut(it)}):
                continue
            if open_kinds != kinds:
                some = list(compress(some, map(open_kinds.__contains__, map(type, some))))
            if open_kinds == {tuple} and self._are_rows(some):
                continue
            ids = set(map(id, some))
            known = set().union(*(it & ids for it in (self._seen.keys(), shared.keys(), *above)))
            if known or len(ids) < len(some):
                counts, by_id = Counter(map(id, some)), dict(zip(map(id, some), some, strict=True))
                some = list(map(by_id.__getitem__, ids - known))
                shared |= {at: by_id[at] for at in ids - known if counts[at] > 1}
                open_kinds = set(map(type, some))
            if len(above) == _LEVELS_IN_BULK or not open_kinds <= self._ordinary:
                return False
            if not self._sweep(gc.get_referents(*some), shared, (*above, ids)):
                return False
        return True

    def _are_rows(self, tuples: list[Any]) -> bool:
        """The usual case, such as pairs of a path and a label, which needs no ids."""
        are_short = max(map(len, tuples)) <= _SHORT
        return are_short and all(map(self._is_shut, set(map(type, gc.get_referents(*tuples)))))


def _is_shut(kind: type) -> bool:
    is_trainer = hasattr(kind, "__hookcore_run__")
    # A dataset of the user's may have a dtype too.
    is_array = hasattr(kind, "dtype") and not is_users_class(kind)
    return issubclass(kind, _PLAIN + _SHARED) or is_trainer or is_array


def _dict_of(value: Any) -> dict[str, Any]:
    try:  # round `__getattr__`, which may load something or raise anything
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return own if isinstance(own, dict) else {}


def _slots(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(member) is types.MemberDescriptorType:
                with suppress(AttributeError):  # not assigned yet
                    yield name, member.__get__(value)


def _named_by(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    if _package(function) in _FRAMEWORKS:
        return
    code, known = function.__code__, function.__globals__
    yield from _closure(function)
    yield from ((name, known[name]) for name in code.co_names if name in known)
    yield "defaults", function.__defaults__


def _closure(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents


def _named_within(function: types.FunctionType) -> Iterator[tuple[object, Any]]:
    """Through inner functions and comprehensions, and through the user's modules and classes."""
    yield "wrapped", vars(function).get("__wrapped__")
    if _is_installed(function.__code__.co_filename) or _package(function) in _FRAMEWORKS:
        return
    yield "keyword defaults", function.__kwdefaults__
    names = list(dict.fromkeys(names_used(function.__code__)))
    named, modules = list(_closure(function)), set()
    named += [(it, function.__globals__[it]) for it in names if it in function.__globals__]
    for path, value in named:  # which grows
        yield path, value
        if isinstance(value, type):
            yield from ((f"{path}.{name}", it) for name, it in _users_members(value))
        elif isinstance(value, types.ModuleType) and value not in modules and _is_users(value):
            modules.add(value)
            named += [(f"{path}.{it}", vars(value)[it]) for it in names if it in vars(value)]


def names_used(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that `code` names, also in its inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_used(constant)


def _users_members(kind: type) -> Iterator[tuple[object, Any]]:
    """The methods and class attributes of a class and its bases, as far as the user wrote them."""
    for own in kind.__mro__:
        if _package(own) not in _FRAMEWORKS and is_users_class(own):
            for name, member in vars(own).items():
                if isinstance(member, staticmethod | classmethod | property):
                    member = member.fget if isinstance(member, property) else member.__func__
                if not name.startswith("__") or isinstance(member, types.FunctionType):
                    yield f"{own.__name__}.{name}", member


def _package(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def is_users_class(kind: type) -> bool:
    return _is_users(sys.modules.get(kind.__module__))


def _is_users(module: Any) -> bool:
    known = getattr(module, "__dict__", {})
    package = known.get("__name__", "").partition(".")[0]
    is_library = package in _FRAMEWORKS or package in sys.stdlib_module_names
    return not (is_library or _is_installed(known.get("__file__") or ""))


@cache
def _is_installed(file: str) -> bool:
    is_standard = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen "))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
