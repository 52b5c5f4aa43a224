"""Standing in a host's way for the length of a call, and leaving it as it was."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from hookcore._contracts.errors import UnsupportedError


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[Any]:
    """For a while, this one object has another attribute. Yields the one that it had."""
    original, was_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, replacement)
    try:
        yield original
    finally:
        setattr(owner, name, original) if was_own else delattr(owner, name)


def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """For a while, a call of the method goes to `wrapper`, with the method as first argument."""
    original = getattr(owner, method)
    replacement = partial(wrapper, original)
    # PyTorch's schedulers leave a mark on `optimizer.step`, and warn if it is gone.
    vars(replacement).update(getattr(original, "__dict__", {}))
    return patched(owner, method, replacement)


def require_names(owner: Any, paths: Iterable[str], host: str, tested: str) -> None:
    """Raise one error that lists those of the dotted `paths` that `owner` lacks.

    `host` has the host's name and version, and `tested` the versions that are known to work.
    """
    missing = []
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            missing.append(path)
    if missing:
        raise UnsupportedError(
            f"HookCallback needs {', '.join(missing)}, which {host} does not have. It is tested "
            f"with {tested}: install one of those, or upgrade hookcore."
        )


@contextmanager
def restoring_attributes(owner: Any) -> Iterator[None]:
    """Afterwards its numbers, lists and dicts are as they were, and so are those in its dicts."""
    numbers = {name: it for name, it in vars(owner).items() if type(it) in (int, float)}
    found: dict[int, tuple[Any, Any]] = {}
    waiting = list(vars(owner).values())
    while waiting:
        if isinstance(held := waiting.pop(), dict) and id(held) not in found:
            found[id(held)] = held, dict(held)
            waiting += held.values()
        elif type(held) in (list, deque):
            found[id(held)] = held, list(held)
    try:
        yield
    finally:
        vars(owner).update(numbers)
        for held, before in found.values():
            now = list(held.values() if isinstance(held, dict) else held)
            then = list(before.values()) if isinstance(before, dict) else before
            if list(map(id, now)) != list(map(id, then)):
                held.clear()
                held.update(before) if isinstance(held, dict) else held.extend(before)
