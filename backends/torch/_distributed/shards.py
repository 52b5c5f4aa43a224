"""Reading a sharded checkpoint so that each rank holds only its own part."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hookcore.backends.torch._distributed.sharding import by_layout, is_sharded

# A file's pages count as memory for as long as it is open, so it is read in several goes.
_GOES = 16


class Unread(NamedTuple):
    """A weight that stays in its files until the checkpoint is known to fit."""

    shards: Shards
    name: str
    shape: torch.Size
    dtype: torch.dtype


class Shards:
    def __init__(self, folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        storage: Any = dcp.HuggingFaceStorageReader(str(folder))
        vars(storage)["read_metadata"] = functools.cache(storage.read_metadata)
        self._storage = storage
        self._layout: dict[str, Any] = self._storage.read_metadata().state_dict_metadata

    def unread(self) -> dict[str, Unread]:
        return {k: Unread(self, k, it.size, it.properties.dtype) for k, it in self._layout.items()}

    def read(self, model: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """What was saved in parts is sharded like its tensor of `model`; the rest is whole."""
        by_shape: dict[torch.Size, dict[str, Any]] = {}
        for name, tensor in (model or {}).items():
            by_shape.setdefault(tensor.shape, {})[_dotted(name)] = tensor
        tensors = {}
        for key, it in self._layout.items():
            owner = _owner(key, by_shape.get(it.size, {})) if len(it.chunks) > 1 else None
            tensors[key] = (
                torch.empty_like(owner, dtype=it.properties.dtype)
                if owner is not None and is_sharded(owner)
                else torch.empty(it.size, dtype=it.properties.dtype)
            )
        self.fill(tensors)
        return tensors

    def fill(self, tensors: dict[str, Any]) -> None:
        import torch.distributed.checkpoint as dcp

        most = sum(it.numel() for it in tensors.values()) / _GOES
        some: dict[str, Any] = {}
        size = 0
        for at, (name, tensor) in enumerate(tensors.items(), 1):
            some[name], size = tensor, size + tensor.numel()
            if size >= most or at == len(tensors):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "torch.distributed is disabled")
                    dcp.load(some, storage_reader=self._storage, no_dist=True)
                some, size = {}, 0


def _dotted(name: str) -> str:
    """As it stands in a stored tensor's key."""
    return "." + "".join(it if it.isalnum() else "." for it in name) + "."


def _owner(key: str, of_its_shape: Mapping[str, Any]) -> Any:
    """The one that `key` names; or any, if all lie alike."""
    if len(by_layout(of_its_shape.values())) == 1:
        return next(iter(of_its_shape.values()))
    named = [name for name in of_its_shape if name in f"{key}."]
    return of_its_shape[max(named, key=len)] if named else None
