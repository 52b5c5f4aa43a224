"""Errors that every backend raises in the same words."""

from collections.abc import Mapping
from typing import Any

from hookcore._contracts.errors import ConfigError, HookcoreError, abridge

_BACKEND_OF = {
    "torch": "torch",
    "paddle": "paddle",
    "jax": "jax",
    "jaxlib": "jax",
    "flax": "jax",
    "optax": "jax",
}


def missing_framework(extra: str, error: ModuleNotFoundError) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"This needs hookcore's {extra!r} extra, but {error.name} is not installed. From a clone "
        f'of hookcore: pip install ".[{extra}]"; or: pip install "hookcore[{extra}] @ git+URL".',
        name=error.name,
    )


def wrong_framework(what: str, value: object, backend: str, expected: str) -> ConfigError:
    """The error for a model or optimizer that `backend` cannot use."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    other = next((_BACKEND_OF[it] for it in packages if it in _BACKEND_OF), backend)
    found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
    fix = f" It belongs to {other}: use hookcore.backends.{other}.Trainer." * (other != backend)
    return ConfigError(f"The {backend} Trainer's {what} must be {expected}, not {found}.{fix}")


def check_same_tensors(
    given: Mapping[str, Any],
    wanted: Mapping[str, Any],
    error: type[HookcoreError],
    message: str,
    *,
    partial: bool = False,
) -> None:
    """Raise `error` unless `given` has the names and shapes of `wanted`, or some if `partial`."""
    reshaped = [
        f"{name} {_shape(given[name])} for {_shape(wanted[name])}"
        for name in given.keys() & wanted.keys()
        if _shape(given[name]) != _shape(wanted[name])
    ]
    faults = {
        "missing": [] if partial else list(wanted.keys() - given.keys()),
        "unexpected": list(given.keys() - wanted.keys()),
        "of another shape": reshaped,
    }
    found = [f"{fault}: {abridge(names)}" for fault, names in faults.items() if names]
    if found:
        raise error(f"{message} ({'; '.join(found)}).")


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def plateau_scheduler(scheduler: object) -> ConfigError:
    return ConfigError(
        f"{type(scheduler).__name__} steps with a metric, which LrHook does not give it. Use "
        "ReduceLrOnPlateauHook(monitor, mode) and a plain learning rate instead."
    )
