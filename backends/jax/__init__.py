"""hookcore on JAX."""

from hookcore._contracts import console as _console
from hookcore._contracts import refusals as _refusals

try:
    import flax as _flax  # noqa: F401
    import jax as _jax  # noqa: F401
    import optax as _optax  # noqa: F401
except ModuleNotFoundError as error:
    raise _refusals.missing_framework("jax", error) from error

from hookcore.backends.jax._trainer import JaxEngine, Trainer

_console.filter_framework_handlers()  # Paddle may be loaded too

__all__ = ["JaxEngine", "Trainer"]
