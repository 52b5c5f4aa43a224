"""hookcore on PaddlePaddle."""

from hookcore.engine import missing_framework as _missing_framework

try:
    import paddle as _paddle  # noqa: F401
except ModuleNotFoundError as error:
    raise _missing_framework("paddle", error) from error

from hookcore.backends.paddle._from_callback import from_callback
from hookcore.backends.paddle._hook_callback import HookCallback
from hookcore.backends.paddle._trainer import Trainer

__all__ = ["HookCallback", "Trainer", "from_callback"]
