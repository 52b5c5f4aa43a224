"""Ways of spreading a model over ranks that hookcore would get wrong."""

import torch

from hookcore.backends.torch._distributed.sharding import is_sharded

_WRAPPERS = {
    "FullyShardedDataParallel": "Shard the model with fully_shard instead.",
    "DeepSpeedEngine": "Give the trainer the plain model, or shard it with fully_shard.",
}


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
