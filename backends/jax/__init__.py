"""hookcore on JAX."""

from hookcore.engine import missing_framework as _missing_framework

try:
    import flax as _flax  # noqa: F401
    import jax as _jax  # noqa: F401
    import optax as _optax  # noqa: F401
except ModuleNotFoundError as error:
    raise _missing_framework("jax", error) from error

from hookcore.backends.jax._trainer import Trainer

__all__ = ["Trainer"]
