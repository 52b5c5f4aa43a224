"""What a user's function asks for by name."""

import inspect
from collections.abc import Callable
from typing import Any

_NAMES = ("train", "values", "state", "key")


def declared_arguments(fn: Callable[..., Any]) -> tuple[str, ...]:
    """Those that `fn` has as parameters without a default, after the model and the batch."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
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
