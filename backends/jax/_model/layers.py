"""The modules of an nnx or Equinox model, and the functions that stand among them."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from hookcore.backends.jax._model.structure import is_equinox


def layers_of(model: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    seen: set[int] = set()
    waiting: list[tuple[tuple[Any, ...], Any, bool]] = [((), model, False)]
    while waiting:
        path, node, is_item = waiting.pop()
        if id(node) in seen or isinstance(node, nnx.Variable | nnx.Rngs | nnx.RngStream):
            continue
        is_container = isinstance(node, Mapping | list | tuple | nnx.List)
        is_module = not is_container and (isinstance(node, nnx.Pytree) or is_equinox(node))
        if is_module or (is_item and not is_container and callable(node)):
            found[".".join(map(str, path))] = node
        if is_module or is_container:
            seen.add(id(node))
            held = vars(node) if is_module else node
            items = held.items() if isinstance(held, Mapping) else enumerate(held)
            waiting += [((*path, key), it, is_container) for key, it in items]
    return found
