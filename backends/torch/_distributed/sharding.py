"""Tensors that are spread over a mesh of ranks."""

import sys
from collections.abc import Iterable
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


def layout_of(tensor: Any) -> tuple[Any, ...] | None:
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def by_layout(tensors: Iterable[Any]) -> list[list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for tensor in tensors:
        groups.setdefault(layout_of(tensor), []).append(tensor)
    return list(groups.values())


def like(tensor: torch.Tensor, target: Any) -> torch.Tensor:
    """`tensor`, sharded as `target` is. For a full one, which every rank has, nothing is sent."""
    if not is_sharded(target) or layout_of(tensor) == layout_of(target):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = target.device_mesh, target.placements
    return distribute_tensor(whole(tensor), mesh, placements, src_data_rank=None)
