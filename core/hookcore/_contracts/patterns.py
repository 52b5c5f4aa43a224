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
    for item in items:
        stem = item.removesuffix(".")
        # As it is written first, since a name may hold brackets.
        found = [name for name in names if name == stem or name.startswith(f"{stem}.")]
        if not found:
            glob = re.compile("|".join(map(fnmatch.translate, (stem, f"{stem}.*"))))
            found = list(filter(glob.match, names))
        if not found:
            parents = {name.rsplit(".", cut)[0] for name in names for cut in range(4)}
            raise ConfigError(
                f"The pattern {item!r} matches nothing.{suggest(item, parents)} The names are: "
                f"{abridge(names)}."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]
