"""Choosing tensors by name."""

import fnmatch
import re
from collections.abc import Collection, Sequence

from hookcore._contracts.errors import ConfigError, abridge, suggest

Pattern = str | Sequence[str] | None
"""A name, a parent's name, an fnmatch pattern for either, or a list of those. None is all."""


def matching(names: Collection[str], pattern: Pattern) -> list[str]:
    """The `names` that `pattern` chooses, in their order. Each item must match something."""
    if pattern is None:
        return list(names)
    items = [pattern] if isinstance(pattern, str) else pattern
    if not (isinstance(items, Collection) and items and all(isinstance(it, str) for it in items)):
        raise ConfigError(f"A pattern is a name or a list of names, not {pattern!r}.")
    chosen: set[str] = set()
    under = _by_parent(names)
    for item in items:
        stem = item.removesuffix(".")
        found = under.get(stem)  # as it is written first, since a name may hold brackets
        if not found:
            glob = re.compile("|".join(map(fnmatch.translate, (stem, f"{stem}.*"))))
            # Only the names under the segments that come before the first wildcard can match.
            parent = re.split(r"[*?\[]", stem)[0].rpartition(".")[0]
            found = list(filter(glob.match, under.get(parent, ()) if parent else names))
        if not found:
            raise ConfigError(
                f"The pattern {item!r} matches nothing.{suggest(item, under)} The names are: "
                f"{abridge(names)}."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]


def _by_parent(names: Collection[str]) -> dict[str, list[str]]:
    """Each name under itself and under each of its parents."""
    under: dict[str, list[str]] = {}
    for name in names:
        parent = name
        while parent:
            under.setdefault(parent, []).append(name)
            parent = parent.rpartition(".")[0]
    return under
