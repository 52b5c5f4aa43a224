"""hookcore on PyTorch."""

from hookcore._contracts.refusals import missing_framework as _missing_framework

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise _missing_framework("torch", error) from error

from hookcore.backends.torch._trainer import TorchEngine, Trainer

__all__ = ["TorchEngine", "Trainer"]
