"""What a scheduler or an optimizer keeps in its attributes, which its `state_dict` may lack."""

from __future__ import annotations

import copy
import logging
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from hookcore._contracts.errors import CheckpointError, abridge
from hookcore._contracts.protocols import Stateful
from hookcore._contracts.secrets import has_secret
from hookcore._data.generators import host_generator
from hookcore._data.objects import is_users_class, names_used
from hookcore._eager.given_text import with_given_text, without_given_text
from hookcore._eager.iterators import Counted, Replace, read_by
from hookcore._eager.model import EagerTensors

_PARAMETER, _TENSOR, _DEQUE = "$parameter", "$tensor", "$deque"
_SCALARS = (type(None), bool, int, float, str, bytes)
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger)
_DEEPEST = 6
"""Into other libraries' objects, such as a tracker's client. The user's own have no limit."""
_LONGEST_SETTING = 1000


class _NotData(Exception):
    pass


class _Slot(NamedTuple):
    holder: Any
    name: str
    stored: Any
    has_tensors: bool


class Attributes:
    """The data in `thing` and in the objects that it holds. Functions and models are passed over.

    Only what training has changed is saved. The rest is a setting, which may be a secret, and
    stays as the new script has it.

    Args:
        parameters: The trained parameters by name. They are saved as references.
        is_saved_elsewhere: Given a holder, an attribute's name and its value.
    """

    def __init__(
        self,
        thing: Any,
        tensors: EagerTensors,
        parameters: Callable[[], Mapping[str, Any]],
        is_saved_elsewhere: Callable[[Any, str, Any], bool],
    ) -> None:
        self._thing, self._tensors, self._parameters = thing, tensors, parameters
        self._is_saved_elsewhere = is_saved_elsewhere
        self._is_built = False
        self._first = {path: it for path, it in self._slots().items() if not it.has_tensors}
        self._first_constants, self._is_built = self._constants, True
        self._changed: set[str] = set()
        """What an earlier process has changed, even if it is now as this one has found it."""

    def state_dict(self) -> dict[str, Any]:
        slots = self._slots()
        if self._lost:
            raise CheckpointError(
                f"Cannot save the {type(self._thing).__name__}: it keeps an iterator in "
                f"{abridge(self._lost)}, which it has not had from the start, or holds in a tuple. "
                "Keep a count instead."
            )
        return {
            "values": {
                path: without_given_text(it.stored, self._as_built(path))
                for path, it in slots.items()
                if self._is_progress(path, it)
            },
            "generators": {path: it.state_dict() for path, it in self._generators.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        slots, self._named = self._slots(), self._parameters()
        unchanged = set(state.get("unchanged", ()))  # format 2 has stored those too
        saved = {path: it for path, it in state["values"].items() if path not in unchanged}
        self._changed = set(saved)
        values = {
            path: it.stored
            for path, it in self._first.items()
            if path not in self._passed_over
            if path not in slots or self._is_progress(path, slots[path])
        }
        values |= {path: with_given_text(it, self._as_built(path)) for path, it in saved.items()}
        for path, stored in values.items():
            parent, _, name = path.rpartition("/")
            if parent in self._holders:
                attributes = vars(self._holders[parent])
                attributes[name] = self._revived(stored, attributes.get(name))
        for path in state["generators"].keys() & self._generators.keys():
            self._generators[path].load_state_dict(state["generators"][path])

    def settings(self) -> dict[str, Any]:
        """The numbers that are as they were built, of those that the code of `thing` names."""
        slots = self._slots()
        named = {
            name
            for it in self._holders.values()
            if hasattr(it, "step")
            for name in _names_in(type(it))  # type: ignore[arg-type]
        }
        found = {
            path: it.stored
            for path, it in slots.items()
            if it.name in named and not self._is_progress(path, it)
        }
        found |= {k: it for k, it in self._constants.items() if self._first_constants.get(k) == it}
        return {path[1:]: it for path, it in found.items() if _is_numeric(it)}

    def _as_built(self, path: str) -> Any:
        return self._first[path].stored if path in self._first else None

    def _is_progress(self, path: str, slot: _Slot) -> bool:
        is_known = path in self._first and path not in self._changed
        return slot.has_tensors or not is_known or repr(self._as_built(path)) != repr(slot.stored)

    def _slots(self) -> dict[str, _Slot]:
        self._names = {id(it): name for name, it in self._parameters().items()}
        self._holders: dict[str, Any] = {}
        self._generators: dict[str, Stateful] = {}
        self._constants: dict[str, Any] = {}
        self._lost: list[str] = []
        self._passed_over: set[str] = set()
        return dict(self._walk(self._thing, "", (), None))

    def _walk(
        self, holder: Any, path: str, within: tuple[int, ...], replace: Replace | None
    ) -> Iterator[tuple[str, _Slot]]:
        inner = (*within, id(holder))
        if (generator := host_generator(holder)) is not None:
            self._generators[path] = generator
        elif isinstance(holder, Iterator) and not hasattr(holder, "__dict__"):
            self._follow_iterator(holder, path, replace)
        elif id(holder) in within or (len(within) >= _DEEPEST and not _is_own(holder)):
            return
        elif isinstance(holder, list | tuple | dict):
            for key, item in list(
                holder.items() if isinstance(holder, dict) else enumerate(holder)
            ):
                if type(key) in (int, str) and not self._is_saved_elsewhere(holder, "", item):
                    put = None if isinstance(holder, tuple) else partial(holder.__setitem__, key)
                    yield from self._walk(item, f"{path}/{key}", inner, put)
        elif isinstance(holder, types.FunctionType | partial):
            for name, value, put_back in read_by(holder):
                if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
                    self._follow_iterator(value, f"{path}/{name}", put_back)
                elif _is_numeric(value) and not has_secret(name, value):
                    self._constants[f"{path}/{name}"] = copy.deepcopy(value)
        elif self._is_part(holder):
            self._holders[path] = holder
            for name, value in list(vars(holder).items()):
                is_secret = isinstance(value, str | bytes) and has_secret(name, value)
                if is_secret or self._is_saved_elsewhere(holder, name, value):
                    self._passed_over.add(f"{path}/{name}")
                    continue
                self._has_tensors = False
                try:
                    stored = self._stored(value, ())
                except _NotData:
                    put = partial(vars(holder).__setitem__, name)
                    yield from self._walk(value, f"{path}/{name}", inner, put)
                else:
                    yield f"{path}/{name}", _Slot(holder, name, stored, self._has_tensors)

    def _follow_iterator(self, iterator: Iterator[Any], path: str, replace: Replace | None) -> None:
        if not (isinstance(iterator, Counted) or self._is_built or replace is None):
            replace(iterator := Counted(iterator))
        if isinstance(iterator, Counted):
            self._generators[path] = iterator
        else:
            self._lost.append(path[1:])

    def _is_part(self, value: Any) -> bool:
        is_foreign = hasattr(value, "named_parameters") or hasattr(value, "__hookcore_run__")
        is_library = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        return (
            hasattr(value, "__dict__")
            and not (is_foreign or isinstance(value, _SHARED) or self._tensors.is_tensor(value))
            and not (is_library and type(value).__module__ not in ("__main__", "types"))
            and not any(value is it for it in self._holders.values())
        )

    def _stored(self, value: Any, within: tuple[int, ...]) -> Any:
        import numpy as np

        if type(value) in _SCALARS:
            return value
        if id(value) in self._names:
            return _PARAMETER, self._names[id(value)]
        if self._tensors.is_tensor(value):
            self._has_tensors = True
            return _TENSOR, value, self._tensors.placement(value)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self._has_tensors |= value.size > 1
            return value.copy()
        if id(value) in within:
            raise _NotData
        inner = (*within, id(value))
        if type(value) in (list, tuple, set, deque):
            items = [self._stored(it, inner) for it in value]
            return (_DEQUE, items, value.maxlen) if type(value) is deque else type(value)(items)
        if isinstance(value, dict):
            if any(self._tensors.is_tensor(it) and id(it) not in self._names for it in value):
                raise _NotData
            return {self._stored(k, inner): self._stored(it, inner) for k, it in value.items()}
        raise _NotData

    def _revived(self, stored: Any, current: Any) -> Any:
        """Containers and tensors are filled in place, since others may hold them too."""
        tag = stored[0] if type(stored) is tuple and stored and type(stored[0]) is str else None
        if tag == _PARAMETER:
            return self._named[stored[1]]
        if tag == _TENSOR:
            return self._filled(current, *stored[1:])
        if tag == _DEQUE:
            return deque(self._revived(stored[1], None), stored[2])
        if isinstance(stored, dict):
            target = current if isinstance(current, dict) else {}
            keys = [self._revived(key, None) for key in stored]
            items = [
                self._revived(it, target.get(key))
                for key, it in zip(keys, stored.values(), strict=True)
            ]
            target.clear()
            for key, item in zip(keys, items, strict=True):
                target[key] = item
            return target
        if isinstance(stored, list | tuple | set):
            olds = list(current) if isinstance(current, list | tuple) else []
            olds += [None] * len(stored)
            items = [self._revived(it, old) for it, old in zip(stored, olds, strict=False)]
            if type(current) is list and type(stored) is list:
                current[:] = items
                return current
            return type(stored)(items)
        return stored

    def _filled(self, current: Any, tensor: Any, placement: Any) -> Any:
        tensors = self._tensors
        if not tensors.is_tensor(current) or (current.shape, current.dtype) != (
            tensor.shape,
            tensor.dtype,
        ):
            return tensors.place(tensors.clone(tensor), placement)
        tensors.copy_into(current, tensor)
        return current


def _is_own(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) or is_users_class(type(value))


def _is_numeric(value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    items = [*value, *value.values()] if type(value) is dict else items
    return 0 < len(items) <= _LONGEST_SETTING and all(
        type(it) in (bool, int, float) for it in items
    )


@cache
def _names_in(kind: type) -> frozenset[str]:
    functions = (it for own in kind.__mro__ for it in vars(own).values())
    codes = (it.__code__ for it in functions if isinstance(it, types.FunctionType))
    return frozenset(name for code in codes for name in names_used(code))


def data_only(value: Any, is_tensor: Callable[[Any], bool]) -> Any:
    """A `state_dict` without the functions and objects in it, which `with_objects` puts back."""
    if type(value) is dict:
        kept = {key: it for key, it in value.items() if not _is_object(it, is_tensor)}
        return {key: data_only(it, is_tensor) for key, it in kept.items()}
    if type(value) in (list, tuple):
        return type(value)(
            None if _is_object(it, is_tensor) else data_only(it, is_tensor) for it in value
        )
    return value


def with_objects(saved: Any, current: Any, is_tensor: Callable[[Any], bool]) -> Any:
    if _is_object(current, is_tensor) and saved is None:
        return current
    if type(saved) is dict and type(current) is dict:
        objects = {key: it for key, it in current.items() if _is_object(it, is_tensor)}
        return objects | {
            key: with_objects(it, current.get(key), is_tensor) for key, it in saved.items()
        }
    if type(saved) in (list, tuple) and type(current) is type(saved) and len(saved) == len(current):
        return type(saved)(
            with_objects(*pair, is_tensor) for pair in zip(saved, current, strict=True)
        )
    return saved


def _is_object(value: Any, is_tensor: Callable[[Any], bool]) -> bool:
    is_data = isinstance(value, (*_SCALARS, Collection)) or hasattr(value, "dtype")
    return not (is_data or is_tensor(value)) or hasattr(value, "named_parameters")
