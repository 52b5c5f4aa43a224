"""Choosing the device, and how it computes."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from hookcore import ConfigError, UnsupportedError
from hookcore.backends.torch._distributed.sharding import is_sharded
from hookcore.engine import EngineOptions

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(model: torch.nn.Module, options: EngineOptions) -> torch.device:
    if isinstance(options.device, str) and options.device == "auto":
        device = _automatic(model)
    else:
        try:
            device = torch.device(options.device)
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise ConfigError(
                f'PyTorch cannot use device={options.device!r} here ({error}). Use "auto" or "cpu".'
            ) from error
    if device.type not in ("cpu", "meta"):
        if device.index is None:
            # A launcher may show each process only its own device.
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            device = torch.device(
                device.type, local_rank % max(1, torch.accelerator.device_count())
            )
        torch.accelerator.set_device_index(device)
    if options.precision != "fp32" and not _can_autocast(device, _HALF[options.precision]):
        raise UnsupportedError(
            f'{device} cannot compute in {options.precision}. Use precision="fp32".'
        )
    return device


def _automatic(model: torch.nn.Module) -> torch.device:
    parameters: list[Any] = list(model.parameters())
    for shard in filter(is_sharded, parameters):
        kind = shard.device_mesh.device_type
        if shard.device.type == kind:
            return shard.device  # type: ignore[no-any-return]
        # It is offloaded, and computes where `fully_shard` has left this rank.
        return torch.device(kind, torch.get_device_module(kind).current_device())
    device = parameters[0].device if parameters else torch.device("cpu")
    if device.type == "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator if accelerator and _can_serve(accelerator, parameters) else device
    is_in_one_place = len({it.device for it in parameters}) == 1
    if is_in_one_place and device.index == 0 and not hasattr(model, "device_ids"):
        return torch.device(device.type)  # where `model.cuda()` puts it on every rank
    return device


def _can_serve(accelerator: torch.device, parameters: list[Any]) -> bool:
    """Apple's GPU has no float64, and no way of talking to other processes."""
    is_wide = any(it.dtype in (torch.float64, torch.complex128) for it in parameters)
    return accelerator.type != "mps" or not (is_wide or int(os.environ.get("WORLD_SIZE", 1)) > 1)


def _can_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    """Tried for real, because autocast only warns when it falls back to fp32."""
    try:
        with torch.autocast(device.type, dtype):
            ones = torch.ones(2, 2, device=device)
            return (ones @ ones).dtype == dtype
    except RuntimeError:
        return False


def at_precision(
    fn: Callable[..., Any], device: torch.device, precision: str
) -> Callable[..., Any]:
    if precision == "fp32":
        return fn

    def autocast(model: Any, batch: Any) -> Any:
        with torch.autocast(device.type, _HALF[precision]):
            return fn(model, batch)

    return autocast


def other_devices(model: torch.nn.Module, device: torch.device) -> list[torch.device]:
    """Those of its kind on which the model computes too."""
    found = {it.device for it in (*model.parameters(), *model.buffers())}
    for module in model.modules():
        if isinstance(module, torch.nn.DataParallel):
            found.update(torch.device(device.type, it) for it in module.device_ids)
    others = (it for it in found if it.type == device.type and it.index != device.index)
    return sorted(others, key=lambda it: it.index or 0)


def make_deterministic(model: torch.nn.Module) -> None:
    """For the whole process, as all of PyTorch's switches are."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    recurrent = (it for it in model.modules() if isinstance(it, torch.nn.RNNBase))
    if any(it.dropout and it.num_layers > 1 for it in recurrent):
        torch.backends.cudnn.enabled = False  # its dropout has a state that cannot be saved
