"""hookcore on PaddlePaddle."""

import warnings as _warnings

from hookcore._contracts import console as _console
from hookcore._contracts import refusals as _refusals

try:
    # Paddle says so on import, though only the compiling of C++ extensions would use it.
    _warnings.filterwarnings("ignore", "No ccache found", UserWarning)
    import paddle as _paddle  # noqa: F401
except ModuleNotFoundError as error:
    raise _refusals.missing_framework("paddle", error) from error

from hookcore.backends.paddle._hosts.callback import HookCallback
from hookcore.backends.paddle._hosts.from_callback import from_callback
from hookcore.backends.paddle._trainer import PaddleEngine, Trainer

_console.filter_framework_handlers()

__all__ = ["HookCallback", "PaddleEngine", "Trainer", "from_callback"]
