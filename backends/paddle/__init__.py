"""hookcore on PaddlePaddle."""

from hookcore.engine import missing_framework as _missing_framework

try:
    import paddle as _paddle  # noqa: F401
except ModuleNotFoundError as error:
    raise _missing_framework("paddle", error) from error

from hookcore.backends.paddle._trainer import Trainer

__all__ = ["Trainer"]

_LAZY = {"HookCallback": "._hook_callback", "from_callback": "._from_callback"}


def __getattr__(name: str) -> object:
    import importlib

    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)
