"""Tensors that `fully_shard` has spread over ranks."""

import sys
from typing import Any

import torch


def is_sharded(tensor: Any) -> bool:
    # Without its module there can be no DTensor, and importing that is slow.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(tensor, kind)


def whole(tensor: Any) -> torch.Tensor:
    """The full tensor. For a sharded one, all ranks must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, sharing its memory."""
    if not is_sharded(tensor):
        return tensor  # type: ignore[no-any-return]
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[no-any-return]


def like(tensor: torch.Tensor, target: Any) -> torch.Tensor:
    """A full tensor, which every rank has, sharded as `target` is. Nothing is sent."""
    if not is_sharded(target) or is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
