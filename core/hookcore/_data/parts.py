"""Looking inside a loader for its samplers and datasets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_LINKS = ("batch_sampler", "sampler", "dataset", "datasets", "loader", "data")
_LISTS = ("datasets", "parents")
_MOST_PARTS = 4096


def parts_of(loader: Any, links: Iterable[str] = _LINKS) -> list[Any]:
    """Return `loader` and the samplers and datasets that it holds, each once."""
    found = {id(loader): loader}
    waiting = [loader]
    while waiting and len(found) < _MOST_PARTS:
        holder = waiting.pop(0)
        for link in links:
            if link == "data" and link not in getattr(holder, "__dict__", ()):
                continue  # as a property, it may load something
            held = getattr(holder, link, None)
            for part in held if link in _LISTS and isinstance(held, list | tuple) else [held]:
                if (
                    hasattr(part, "__dict__")
                    and not hasattr(part, "shape")
                    and id(part) not in found
                ):
                    found[id(part)] = part
                    waiting.append(part)
    return list(found.values())
