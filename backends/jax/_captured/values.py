"""The Python values that a function reads from outside, which tracing turns into constants.

The survey has no limit of size or depth. Where code reads a constant path, as `cfg.loss["kl"]`,
only that is watched; a value that is used in any other way is watched with all that it holds.
"""

from __future__ import annotations

import gc
import inspect
import io
import logging
import operator
import os
import site
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, cached_property, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import jax
import numpy as np
from flax import nnx
from xxhash import xxh3_64_digest

from hookcore import BaseTrainer, Hook
from hookcore._contracts.arguments import signature
from hookcore.backends.jax._captured.reads import Key, Path, reads_of
from hookcore.backends.jax._captured.watch import COMPARABLE, MISSING, PLAIN, Getter, Watch, fetched
from hookcore.backends.jax._model.stand_in import StandIn
from hookcore.backends.jax._model.structure import children_of, is_equinox
from hookcore.backends.jax._private import cells_of

_INSTALLED = tuple(os.path.join(it, "") for it in (*site.getsitepackages(), site.USER_SITE or "?"))
_JAX = ("jax", "jaxlib")
_FRAMEWORKS = (*_JAX, "flax", "optax", "equinox", "haiku", "hookcore")
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen")
_OPAQUE = (*PLAIN, jax.Array, jax.core.Tracer, StandIn, logging.Logger, io.IOBase)
_OF_THE_TRAINER = frozenset(
    ["step", "iter", "epoch", "inner_iter", "finished_epochs", "total_iters", "lr", "batch"]
)
_REFLECTION = frozenset(["getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"])
"""Code that mentions one of these may read any attribute."""
_WRITERS = ("append", "appendleft", "extend", "add", "update", "clear")
_FEW = 64
"""A longer container of plain values is compared as a whole, which is quicker."""
_NEVER_TRACED = ("__repr__", "__str__", "__setattr__", "__getstate__")
_CONSTRUCTORS = ("__init__", "__new__")
_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_NO_DICT: Mapping[str, Any] = MappingProxyType({})
_CACHE = type(cache(len))


def survey(function: Callable[..., Any], model: Any) -> Watch:
    """All that `function` and the layers of `model` may read, but for the model's own arrays."""
    return _Survey(function, model).watch


class _Survey:
    def __init__(self, function: Callable[..., Any], model: Any) -> None:
        self.watch = Watch()
        self._package = _package_of(getattr(function, "func", function))
        self._names = {"setup"}  # which linen calls
        """The attributes that code reads of values which the survey could not tell."""
        self._visited: dict[Any, Any] = {}
        self._waiting: list[tuple[Any, Path, str]] = [(function, (), "self")]
        self._objects: list[tuple[Any, str]] = []
        """Those of which only the attributes count that some code names."""
        self._layer_classes: set[type] = set()
        self._model(model)
        while self._waiting:
            while self._waiting:
                thing, path, name = self._waiting.pop()
                if not isinstance(thing, _OPAQUE) and self._is_new(thing, "path", path):
                    self._step(thing, path, name) if path else self._whole(thing, name)
            for thing, name in self._objects:
                self._named_attributes(thing, name)

    def _is_new(self, thing: Any, *how: Any) -> bool:
        key = (id(thing), *how)
        is_new = key not in self._visited
        self._visited[key] = thing  # held, or another could get its id
        return is_new

    def _is_library(self, thing: Any) -> bool:
        """Whether a function, class or module is another's than the user's."""
        if isinstance(thing, FunctionType):
            file, package = thing.__code__.co_filename, thing.__globals__.get("__name__", "")
        else:
            package = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
            file = getattr(sys.modules.get(package), "__file__", None) or ""
        package = str(package).partition(".")[0]
        if file.startswith(_INSTALLED):
            return package != self._package or package in _FRAMEWORKS
        return file.startswith(_STANDARD) or package in sys.builtin_module_names

    def _follow(self, holder: Any, get: Getter, key: Any, rest: Path, name: str) -> None:
        value = fetched(get, key)
        is_code = callable(value) and isinstance(holder, ModuleType) and self._is_library(holder)
        if not (is_code or isinstance(value, ModuleType)) and self._is_new(holder, "place", key):
            self.watch.add(name, get, key)
        self._waiting.append((value, rest, name))

    def _hold(self, things: Iterable[Any], name: str) -> None:
        """Look into things whose places never change."""
        self._waiting += [(it, (), name) for it in things]

    def _model(self, node: Any) -> None:
        """Each trace has a model of its own, which shares only its classes and its settings."""
        if isinstance(node, (*_OPAQUE, nnx.Variable)) or not self._is_new(node, "model"):
            return
        if isinstance(node, nnx.Pytree) or is_equinox(node):
            self._layer_classes.add(type(node))
            self._hold([type(node)], type(node).__name__)
            fields = getattr(node, "__dict__", {}).items()
            children = [it for name, it in fields if not name.startswith("_pytree")]
        elif any(isinstance(it, jax.Array | jax.core.Tracer) for it in jax.tree.leaves(node)):
            children = children_of(node)
        else:
            return self._hold([node], "a setting of the model")
        for child in children:
            self._model(child)

    # One step along a path

    def _step(self, thing: Any, path: Path, name: str) -> None:
        first, rest = path[0], path[1:]
        if first == "__len__":
            self.watch.add(f"len({name})", len, thing)
        elif _is_array(thing):
            if first not in ("shape", "ndim", "size", "dtype"):
                self._hold([thing], name)
                self._lose_track(rest)
        elif isinstance(first, Key) and self._has_own_lookup(thing):
            self._hold([thing], name)
            self._lose_track(rest)
        elif isinstance(first, Key):
            self._computed(thing, _items_of(thing), first.value, rest, f"{name}[{first.value!r}]")
        elif isinstance(thing, BaseTrainer) and first == "values":
            self.watch.add(f"{name}.values", lambda it: repr(dict(it.values)), thing)
        elif isinstance(thing, BaseTrainer) and hasattr(BaseTrainer, first):
            if first in _OF_THE_TRAINER:
                self._follow(thing, partial(getattr, thing), first, rest, f"{name}.{first}")
        elif not (isinstance(thing, list | dict | set | deque) and first in _WRITERS):
            self._attribute(thing, first, rest, name)

    def _has_own_lookup(self, thing: Any) -> bool:
        """Whether it is a dict of the user's whose items are not simply what it holds."""
        methods = (getattr(type(thing), it, None) for it in ("__getitem__", "__missing__", "get"))
        return isinstance(thing, dict) and any(
            isinstance(it, FunctionType) and not self._is_library(it) for it in methods
        )

    def _attribute(self, thing: Any, attribute: str, rest: Path, name: str) -> None:
        found = inspect.getattr_static(thing, attribute, MISSING)
        is_own = isinstance(thing, ModuleType) or attribute in _dict_of(thing)
        get, place = partial(getattr, thing), f"{name}.{attribute}"
        if isinstance(found, staticmethod | classmethod) or (not is_own and callable(found)):
            self._hold([fetched(get, attribute)], name)  # a method, bound anew each time
            self._lose_track(rest)
            is_replaceable = isinstance(found, FunctionType) and not self._is_library(found)
            if is_replaceable and self._is_new(thing, "place", attribute):
                self.watch.add(place, partial(_function_of, thing), attribute)
        elif isinstance(found, property) and found.fget and not self._is_library(found.fget):
            self._hold([MethodType(found.fget, thing)], name)  # followed, but not run
            self._lose_track(rest)
        elif isinstance(found, cached_property):
            self._hold([MethodType(found.func, thing)], name)
            self._follow(thing, _items_of(_dict_of(thing)), attribute, rest, place)
            self._lose_track(rest)
        elif is_own:
            self._follow(thing, get, attribute, rest, place)
        else:
            self._computed(thing, get, attribute, rest, place)

    def _computed(self, thing: Any, get: Getter, key: Any, rest: Path, name: str) -> None:
        """A place that code may stand for, as in a config class."""
        value = fetched(get, key)
        is_stored = value is not MISSING and value is fetched(get, key)
        is_absent = value is MISSING and type(thing) is dict
        if is_absent or is_stored or isinstance(value, PLAIN):
            self._follow(thing, get, key, rest, name)
        else:
            self._hold([thing], name)
            self._lose_track((key, *rest))

    # All that a value holds

    def _whole(self, thing: Any, name: str) -> None:
        if isinstance(thing, FunctionType | MethodType | partial):
            self._call(thing, (), {}, name)
        elif isinstance(thing, BuiltinMethodType):
            self._hold([thing.__self__], name)
        elif _is_array(thing):
            if not isinstance(thing, np.ndarray) or _can_be_written(thing):
                self.watch.add(name, _digest, thing)
            self._hold(thing.flat if thing.dtype == object else (), name)
        elif isinstance(thing, weakref.ref | ContextVar):
            get = thing.get if isinstance(thing, ContextVar) else thing
            self._follow(thing, operator.call, partial(get), (), name)
        elif isinstance(thing, _VIEWS):
            self._hold([thing.mapping], name)
        elif isinstance(thing, _CACHE):
            if not self._is_library(inspect.unwrap(thing)):  # the function, and its results so far
                self.watch.add(name, lambda it: it.cache_info().currsize > 0 or None, thing)
                for it in gc.get_referents(thing):
                    self._hold(it.values() if type(it) is dict else [it], name)
        elif isinstance(thing, type | ModuleType):
            if not self._is_library(thing):
                self._objects.append((thing, name))
        elif _package_of(type(thing)) in _JAX:  # such as a jitted function
            self._hold(filter(callable, _dict_of(thing).values()), name)
        else:
            self._items(thing, name)
            self._objects.append((thing, name))

    def _items(self, thing: Any, name: str) -> None:
        if isinstance(thing, tuple | frozenset):
            self._hold(thing, name)
        elif isinstance(thing, (*COMPARABLE, MappingProxyType)):
            is_mapping = isinstance(thing, Mapping)
            items = thing.values() if isinstance(thing, Mapping) else thing
            is_flat = all(issubclass(it, PLAIN) for it in set(map(type, items)))
            if is_mapping or isinstance(thing, set):
                self._hold((it for it in thing if not isinstance(it, PLAIN)), name)
            if isinstance(thing, set) or (
                is_flat and len(thing) > _FEW and isinstance(thing, COMPARABLE)
            ):
                return self.watch.add_all(name, thing)
            self.watch.add(f"len({name})", len, thing)
            for key in list(thing) if is_mapping else range(len(thing)):
                self._follow(thing, _items_of(thing), key, (), f"{name}[{key!r}]")

    def _named_attributes(self, thing: Any, name: str) -> None:
        if isinstance(thing, BaseTrainer):
            self._waiting += [
                (thing, (it,), name)
                for it in self._names & {*_OF_THE_TRAINER, *vars(thing)}
                if not it.startswith("_") and (id(thing), "path", (it,)) not in self._visited
            ]
            return
        classes = (thing if isinstance(thing, type) else type(thing)).__mro__[:-1]
        own = [it for it in classes if it is not Hook and not self._is_library(it)]
        # A library's code is not read, so it may use any attribute of its objects.
        is_open = not isinstance(thing, type | ModuleType | FunctionType) and (
            any(it not in own and it is not Hook and it.__module__ != "abc" for it in classes)
            or not jax.tree_util.all_leaves([thing])
        )
        is_open |= bool(self._names & _REFLECTION)
        is_built = isinstance(thing, type) and thing not in self._layer_classes
        untraced = (*_NEVER_TRACED, *_CONSTRUCTORS * (not is_built))
        if own and (held := _dict_of(thing)) is not _NO_DICT and self._is_new(thing, "size"):
            self.watch.add(f"the attributes of {name}", len, held)  # one may be added
        for holder in dict.fromkeys([*classes, None]):
            for key, value in list(_dict_of(holder or thing).items()):
                is_special = key.startswith("__") and key.endswith("__")
                if holder and isinstance(value, FunctionType):
                    is_used = key in self._names or (is_special and key not in untraced)
                    if is_used and holder in own and self._is_new(thing, holder, key):
                        self._hold([MethodType(value, thing)], name)
                    continue
                is_data = not holder or isinstance(value, MemberDescriptorType)
                is_used = (is_open and is_data) or (
                    key in self._names and (is_data or holder in own)
                )
                is_used &= not is_special or key == "__wrapped__"
                if is_used and (id(thing), "path", (key,)) not in self._visited:
                    self._waiting.append((thing, (key,), name))

    def _call(self, thing: Any, args: tuple[Any, ...], keywords: dict[str, Any], name: str) -> None:
        if isinstance(thing, partial):
            for key in thing.keywords if self._is_new(thing, "keywords") else ():
                self.watch.add(f"{name}.keywords[{key!r}]", thing.keywords.get, key)
            self._call(thing.func, (*thing.args, *args), thing.keywords | keywords, name)
        elif isinstance(thing, MethodType):
            self._call(thing.__func__, (thing.__self__, *args), keywords, name)
        elif not isinstance(thing, FunctionType):
            self._hold([thing, *args, *keywords.values()], name)
        elif self._is_new(thing, "call", *map(id, (*args, *keywords.values()))):
            if self._is_library(thing):  # it may wrap a function of the user's
                held = [fetched(_contents, it) for it in cells_of(thing).values()]
                self._hold([*held, *args, *keywords.values()], name)
                self._hold([os.environ] if thing is os.getenv else (), "os.environ")
            else:
                self._function(thing, args, keywords)

    def _function(
        self, function: FunctionType, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        cells, scope = cells_of(function), function.__globals__
        given: dict[str, Any] = {}
        with suppress(TypeError):  # the call itself will say what is wrong
            bound = signature(function, follow_wrapped=False).bind_partial(*args, **keywords)
            bound.apply_defaults()
            given = bound.arguments
        # A class stands for the model's layers; and a caller may replace a default.
        known = {id(it) for it in (*args, *keywords.values()) if not isinstance(it, type)}
        self._names |= _REFLECTION.intersection(function.__code__.co_names)
        self._hold([scope] if "globals" in function.__code__.co_names else (), "globals()")
        if vars(function) and self._is_new(function, "attributes"):
            self._objects.append((function, function.__name__))
        for kind, name, path in reads_of(function.__code__):
            if kind == "global" and name in scope:
                self._follow(scope, scope.__getitem__, name, path, name)
            elif kind == "local" and name in cells:
                self._follow(
                    cells[name], partial(getattr, cells[name]), "cell_contents", path, name
                )
            elif kind == "local" and name in given:
                self._waiting.append((given[name], path, name))
                self._lose_track(() if id(given[name]) in known else path)
            else:
                self._lose_track((name, *path) if kind == "global" else path)
                self._hold([sys.modules.get(name)] if kind == "module" else (), name)
                self._hold(args[:1] if name == "super" else (), "self")

    def _lose_track(self, path: Path) -> None:
        self._names.update(it for it in path if isinstance(it, str))


def _package_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _dict_of(thing: Any) -> Any:
    found = fetched(partial(object.__getattribute__, thing), "__dict__")
    return vars(thing) if isinstance(thing, type) else _NO_DICT if found is MISSING else found


def _items_of(thing: Any) -> Getter:
    """It adds nothing to a defaultdict."""
    if isinstance(thing, dict):
        return lambda key: dict.get(thing, key, MISSING)
    return partial(operator.getitem, thing)


def _function_of(thing: Any, method: str) -> Any:
    return getattr(found := getattr(thing, method), "__func__", found)


def _is_array(thing: Any) -> bool:
    """Of NumPy, or of another framework such as PyTorch."""
    return hasattr(type(thing), "__dlpack__") and hasattr(type(thing), "dtype")


def _contents(cell: Any) -> Any:
    return cell.cell_contents


def _can_be_written(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (array.flags.writeable or _can_be_written(array.base))


def _digest(array: Any) -> bytes:
    if (array := np.asarray(array)).dtype.hasobject:
        return xxh3_64_digest(array.tobytes())
    return xxh3_64_digest(array.ravel("K").view(np.uint8).data)
