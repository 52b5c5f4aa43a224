"""What a user's function asks for by name."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

_NAMES = ("train", "values", "state", "key")


def signature(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """`inspect.signature`, without evaluating annotations as Python 3.14 does. They may name what
    only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(fn, follow_wrapped=follow_wrapped, annotation_format=Format.STRING)
    return inspect.signature(fn, follow_wrapped=follow_wrapped)


def declared_arguments(fn: Callable[..., Any]) -> tuple[str, ...]:
    """Those that `fn` has as parameters without a default, after the model and the batch."""
    try:
        parameters = list(signature(fn).parameters.values())
    except (TypeError, ValueError):  # a built-in function
        return ()
    positional = [it for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
    later = positional[2:] + [it for it in parameters if it.kind is it.KEYWORD_ONLY]
    return tuple(it.name for it in later if it.name in _NAMES and it.default is it.empty)


class Values(dict[str, Any]):
    """What a function gets as `values`."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"No value {name!r} has been set. Call trainer.set_value({name!r}, ...) first."
        )
