"""Ways of spreading a model over ranks that hookcore would get wrong."""

import gc
import zlib

import torch

from hookcore import UnsupportedError
from hookcore.backends.torch import _private
from hookcore.backends.torch._distributed.sharding import is_sharded
from hookcore.engine import Communicator

_WRAPPERS = {
    "FullyShardedDataParallel": "Shard the model with fully_shard instead.",
    "DeepSpeedEngine": "Give the trainer the plain model, or shard it with fully_shard.",
}
_NO_PIPELINES = (
    "The ranks hold different parts of the model, and pipelines are not supported. Build the whole "
    "model on each, and divide it with fully_shard or parallelize_module."
)


def unsupported_wrapper(model: torch.nn.Module) -> str | None:
    names = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    return next(
        (f"{it} is not supported. {_WRAPPERS[it]}" for it in _WRAPPERS if it in names), None
    )


def shares_samples(model: torch.nn.Module, world_size: int) -> bool:
    """Whether ranks work together on one sample, as in tensor, expert or pipeline parallelism."""
    managed = {
        id(it)
        for module in model.modules()
        if hasattr(module, "set_requires_gradient_sync")
        for it in module.parameters()
    }
    for it in model.parameters():
        if getattr(it, "tensor_model_parallel", False):  # Megatron's mark
            return True
        if is_sharded(it):
            # fully_shard cuts along the mesh's last axis, and copies along any other.
            *outer, last = it.placements  # type: ignore[attr-defined]
            is_plain = all(axis.is_replicate() for axis in outer) and not last.is_replicate()
            if not (is_plain and id(it) in managed and it.device_mesh.size() == world_size):  # type: ignore[attr-defined]
                return True
    return False


def refuse_parts_of_a_model(model: torch.nn.Module, ranks: Communicator) -> None:
    """Plain tensors that are each rank's own would be taken for copies, and get rank 0's values."""
    is_megatrons = any(getattr(it, "tensor_model_parallel", False) for it in model.parameters())
    if any(ranks.all_gather(is_megatrons)):
        raise UnsupportedError(
            "Megatron's tensor parallelism is not supported. Use PyTorch's parallelize_module."
        )
    shapes = [(name, tuple(it.shape)) for name, it in model.named_parameters()]
    everyone = ranks.all_gather((_is_a_stage(model), zlib.crc32(repr(shapes).encode())))
    if any(it for it, _ in everyone) or len(set(everyone)) > 1:
        raise UnsupportedError(_NO_PIPELINES)


def refuse_a_stage(model: torch.nn.Module) -> None:
    if _is_a_stage(model):
        raise UnsupportedError(_NO_PIPELINES)


def _is_a_stage(model: torch.nn.Module) -> bool:
    """A model does not know its pipeline, so this looks among all objects."""
    if (kind := _private.pipeline_stage_class()) is None:
        return False
    own = set(map(id, model.parameters()))
    stages = (it for it in gc.get_objects() if issubclass(type(it), kind))
    spread = (it.submod for it in stages if getattr(it, "group_size", 1) > 1)
    return any(id(it) in own for module in spread for it in module.parameters())
