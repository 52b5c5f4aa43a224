"""Looking inside a loader for its samplers and datasets."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from hookcore._data.objects import reachable

_LINKS = ("batch_sampler", "sampler", "dataset", "datasets", "loader", "data")
_LISTS = ("datasets", "parents")


def parts_of(loader: Any, links: Iterable[str] = _LINKS) -> list[Any]:
    """Return `loader` and the samplers and datasets that it holds, each once."""

    def parts(holder: Any) -> Iterator[tuple[str, Any]]:
        for link in links:
            if link == "data" and link not in getattr(holder, "__dict__", ()):
                continue  # as a property, it may load something
            held = getattr(holder, link, None)
            for part in held if link in _LISTS and isinstance(held, list | tuple) else [held]:
                if hasattr(part, "__dict__") and not hasattr(part, "shape"):
                    yield link, part

    found = [loader, *(it for _, it in reachable([loader], lambda _: True, links=parts))]
    return list({id(it): it for it in found}.values())
