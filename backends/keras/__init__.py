"""hookcore's hooks inside Keras 3, on its JAX and PyTorch backends."""

from typing import TYPE_CHECKING, Any

from hookcore._contracts import refusals as _refusals

if TYPE_CHECKING:
    from hookcore.backends.keras._callback import HookCallback

__all__ = ["HookCallback"]


def __getattr__(name: str) -> Any:
    """Importing Keras fixes its backend, so that waits until the callback is wanted. The command
    line reads a Keras run's checkpoints without it."""
    if name != "HookCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        import keras  # noqa: F401
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "tensorflow":
            raise _refusals.missing_framework("keras", error) from error
        raise ModuleNotFoundError(
            "Keras has looked for TensorFlow, its default backend, on which HookCallback does not "
            "run. Set KERAS_BACKEND=jax or KERAS_BACKEND=torch before Keras is imported.",
            name=error.name,
        ) from error
    from hookcore.backends.keras._callback import HookCallback

    return HookCallback
