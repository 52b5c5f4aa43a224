"""Every use of what JAX's libraries do not promise. A test in tests/backends pins each.

An optax transformation is two closures, so its options can be read only from their cells.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import distributed

from hookcore._contracts.arguments import signature

_LONGEST = 60


def wait_for_all_processes(name: str, seconds: int) -> None:
    """Through the coordinator of `jax.distributed`, which needs no connection between them."""
    client: Any = distributed.global_state.client
    if client is not None:  # a TPU slice can do without one
        client.wait_at_barrier(name, seconds * 1000)


def words_of(array: Any) -> Any:
    """A key's `jax.random.key_data` without the cost of a call, and any other array itself."""
    return getattr(array, "_base_array", array)


raw_value_of = attrgetter("_raw_value")
"""An nnx variable's `get_raw_value()` without the cost of a call."""


class Closure(NamedTuple):
    """One of the functions of which a transformation is made."""

    function: Any
    maker: str
    """The function that defined it, such as `scale_by_adam`."""
    cells: dict[str, Any]
    branch: tuple[Any, ...]
    """The labels under which `optax.partition` holds it."""


def cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closures(
    thing: Any, branch: tuple[Any, ...] = (), outer: tuple[int, ...] = ()
) -> Iterator[Closure]:
    """Those of an optax transformation, in the order in which it applies them."""
    if id(thing) in outer:
        return
    inner: list[tuple[Any, tuple[Any, ...]]] = []
    if isinstance(thing, FunctionType):
        cells = {}
        for name, cell in cells_of(thing).items():
            with suppress(ValueError):  # not assigned
                cells[name] = cell.cell_contents
        yield Closure(thing, thing.__qualname__.partition(".")[0], cells, branch)
        inner = [(it, branch) for it in cells.values()]
    elif isinstance(thing, tuple) and hasattr(thing, "update"):
        inner = [(thing.update, branch)]
    elif isinstance(thing, list | tuple):
        inner = [(it, branch) for it in thing]
    elif isinstance(thing, dict):
        inner = [(it, (*branch, label)) for label, it in thing.items()]
    elif type(owner := getattr(thing, "__self__", thing)).__module__.startswith("optax."):
        inner = [(it, branch) for it in getattr(owner, "__dict__", {}).values()]  # as MultiSteps
    for item, where in inner:
        yield from closures(item, where, (*outer, id(thing)))


def options_of(transformation: Any) -> dict[str, Any]:
    """What it was built with, as plain data. A name that comes again is numbered."""
    options: dict[str, Any] = {}
    makers = []
    for closure in closures(transformation):
        function, found = closure.function, dict(closure.cells)
        if not function.__module__.startswith("optax."):  # such as a schedule of the user's
            code = function.__code__
            found |= {it: function.__globals__.get(it) for it in code.co_names}
            found = {name: it for name, it in found.items() if not isinstance(it, list | dict)}
            found["constants"] = [it for it in code.co_consts if isinstance(it, int | float)]
        elif closure.maker not in ("with_extra_args_support", "chain"):
            makers.append(closure.maker)
        if closure.maker == "scale" and isinstance(size := found.get("step_size"), float | int):
            found = {"learning_rate": -size} if size < 0 else found
        found |= found.pop("other_hps", {})  # those that inject_hyperparams does not inject
        for name, value in found.items():
            if (plain := _plain(value)) is not None:
                free = (f"{name} {at}" if at > 1 else name for at in range(1, len(options) + 2))
                options[next(it for it in free if it not in options)] = plain
    return {"transformation": " + ".join(makers), **options}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _plain(value.item()) if value.ndim == 0 and value.dtype.kind in "biuf" else None
    if type(value) in (bool, int, float, str):
        return value
    if not isinstance(value, Mapping | list | tuple):
        return None
    with suppress(TypeError, ValueError):  # keys that cannot be sorted
        items = jax.tree.leaves_with_path(value)
        if items and all(type(it) in (bool, int, float, str) for _, it in items):
            text = ", ".join(f"{jax.tree_util.keystr(path)}={it}" for path, it in items)
            return text if len(text) <= _LONGEST else f"digest {zlib.crc32(text.encode()):08x}"
    return None


def extra_arguments(transformation: Any) -> set[str]:
    """The names that its parts' `update` functions take."""
    functions = [it.function for it in closures(transformation)]
    return {name for it in functions for name in signature(it).parameters}


def own_schedule(transformation: Any) -> Callable[[Any], Any] | None:
    """The rate by the count of updates, if a schedule that is not injected sets it."""
    parts = [it for it in closures(transformation) if it.maker in ("scale", "scale_by_schedule")]
    first = next((it for it in parts if "step_size_fn" in it.cells), None)
    if first is None:
        return None
    chain = [it.cells for it in parts if it.branch == first.branch[: len(it.branch)]]

    def rate(count: Any) -> Any:
        product = 1.0
        for cells in chain:
            product *= cells["step_size"] if "step_size" in cells else cells["step_size_fn"](count)
        return abs(product)

    return rate
