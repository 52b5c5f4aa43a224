"""Every use of PyTorch's private API. A test in tests/backends pins each."""

import datetime
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


def without_compile_prefix(name: str) -> str:
    """`torch.compile(module)` keeps the module as `_orig_mod`, at any depth."""
    return name.replace("_orig_mod.", "")


def without_wrappers(name: str) -> str:
    """A layer's name without the attributes in which checkpointing and FSDP hold what they wrap."""
    wrappers = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return ".".join(it for it in name.split(".") if it not in wrappers)


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def lerp_all_(targets: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(targets, ends, weight)


def multiply_all_(targets: list[torch.Tensor], factor: Any) -> None:
    torch._foreach_mul_(targets, factor)


def holding(module: torch.nn.Module, tensors: list[Any]) -> torch.nn.Module:
    """`module` with `tensors` as its parameters. An optimizer also takes plain tensors."""
    module._parameters.update((str(at), tensor) for at, tensor in enumerate(tensors))
    return module


def timeout_of(group: Any) -> datetime.timedelta | None:
    for device in group._device_types:
        with suppress(AttributeError, RuntimeError):  # a backend without such options
            return group._get_backend(device).options._timeout  # type: ignore[no-any-return]
    return None


def gloo_threads() -> list[Path]:
    """The folders in Linux's /proc of the threads that run gloo's collectives."""
    found = []
    for thread in sorted(Path("/proc/self/task").glob("*")):
        with suppress(OSError):  # it has ended
            if (thread / "comm").read_bytes() == b"pt_gloo_runloop\n":
                found.append(thread)
    return found


def broadcast_all(tensors: list[torch.Tensor]) -> None:
    """From rank 0, in as few messages as DistributedDataParallel itself would use."""
    distributed: Any = torch.distributed
    with torch.no_grad():
        distributed._broadcast_coalesced(distributed.group.WORLD, tensors, 250 * 2**20, 0)
