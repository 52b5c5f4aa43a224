"""Iterators in a scheduler or an optimizer, such as an `itertools.cycle` of learning rates."""

import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from hookcore._contracts.errors import CheckpointError

Replace = Callable[[Any], None]

_LIBRARIES = ("torch", "paddle", "hookcore")


class Counted:
    """Stands in for an iterator. Its state is the number of items that have been taken."""

    __slots__ = ("_count", "_iterator", "_taken")

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator, self._count = iterator, 0
        self._taken: list[Any] | None = []
        """For going back. None once an item has been too large to keep, as a batch would be."""

    def __iter__(self) -> "Counted":
        return self

    def __next__(self) -> Any:
        taken = self._taken
        if taken is not None and self._count < len(taken):
            item = taken[self._count]
        elif (
            isinstance(item := next(self._iterator), int | float | str | tuple)
            and taken is not None
        ):
            taken.append(item)
        else:
            self._taken = None
        self._count += 1
        return item

    def state_dict(self) -> int:
        return self._count

    def load_state_dict(self, count: int) -> None:
        if count < self._count:
            if self._taken is None:
                raise CheckpointError(
                    "A scheduler or an optimizer holds an iterator that cannot go back to an "
                    "earlier step. Keep a count instead."
                )
            self._count = count
        while self._count < count:
            next(self)


def read_by(function: Any) -> Iterator[tuple[str, Any, Replace | None]]:
    """What a user's function reads besides its arguments, each with a way to replace it."""
    if isinstance(function, partial):
        for name, value in function.keywords.items():
            yield name, value, partial(function.keywords.__setitem__, name)
        yield from ((f"argument {at}", it, None) for at, it in enumerate(function.args))
        function = function.func
    if not isinstance(function, types.FunctionType):
        return
    if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
        return
    code, known = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents, partial(setattr, cell, "cell_contents")
    for name in filter(known.__contains__, code.co_names):
        yield name, known[name], partial(known.__setitem__, name)
    yield "constants", [it for it in code.co_consts if type(it) in (int, float)], None
    yield "defaults", function.__defaults__, None
