"""Every use of PyTorch's private API. A test in tests/backends pins each."""

import datetime
import sys
from collections.abc import Callable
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


def managed_by(wrapper: Any) -> list[Any]:
    """What a DistributedDataParallel certainly averages, or has been told to leave alone.

    It shows only how many were trainable when it was built, so after a change none is certain;
    averaging a gradient twice does no harm.
    """
    named = dict(wrapper.module.named_parameters())
    ignored = [named.pop(it) for it in wrapper.parameters_to_ignore if it in named]
    own = [it for it in named.values() if it.requires_grad]
    count = wrapper._get_ddp_logging_data()["num_parameter_tensors"] if wrapper.logger else len(own)
    return ignored + own * (count == len(own))


def is_packed(name: str, value: Any) -> bool:
    """Whether an entry of a `state_dict` has a quantized layer's weights, or only their type."""
    return isinstance(value, torch.ScriptObject) or "_packed_params" in name.split(".")


def unpacked(packed: Any) -> Any:
    return packed.__getstate__()[0]


def packed_like(packed: Any, state: Any) -> Any:
    new = torch.ScriptObject.__new__(torch.ScriptObject)
    new.__setstate__((state, packed.__getstate__()[1]))  # type: ignore[attr-defined]
    return new


def quantized_like(
    like: torch.Tensor, integers: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor
) -> torch.Tensor:
    if like.qscheme() == torch.per_tensor_affine:
        return torch._make_per_tensor_quantized_tensor(integers, float(scale), int(zero_point))
    axis = like.q_per_channel_axis()
    if like.dtype == torch.quint4x2:  # two in a byte, which no function takes as they are
        new = torch._empty_per_channel_affine_quantized(
            like.shape, scales=scale, zero_points=zero_point, axis=axis, dtype=like.dtype
        )
        storage = torch.empty(0, dtype=torch.uint8).set_(new.untyped_storage())
        storage[: integers.numel()] = integers.flatten()
        return new
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)


def entries_of(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its indices and values as they are, which the public methods give only once coalesced."""
    return sparse._indices(), sparse._values()


def averaging_meshes(module: Any) -> dict[int, Any]:
    """For each parameter that a `fully_shard` module manages itself, by its id: the mesh over
    which its gradient is averaged."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    groups = [state._fsdp_param_group] if groups is None else groups  # older releases have one
    parameters = (it for group in groups if group for it in group.fsdp_params)
    return {id(it.sharded_param): it.mesh_info.mesh for it in parameters}


def pipeline_stage_class() -> type | None:
    """None unless the script has imported it, which is slow."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    return stages and stages._PipelineStageBase  # type: ignore[return-value]


def seeing_operators(run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """A context in which each operator is left to `run`, with its arguments and options."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            # Autograd takes `linear` apart, but inference mode does not.
            if func.namespace == "aten":
                with self:
                    if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                        return result
            return run(func, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def number_of_latest_node() -> int:
    """Autograd makes an operator's node, or an `autograd.Function`'s, before its forward pass."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def numbers_of_nodes_behind(loss: Any) -> set[int]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [it for it, _ in node.next_functions]
    return {it._sequence_nr() for it in seen}


def is_within_an_autograd_function() -> bool:
    """Its `forward` turns forward-mode gradients off too, which `no_grad` does not."""
    return not (
        torch.autograd.forward_ad._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )
