"""Reading a sharded checkpoint so that each rank holds only its own part."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hookcore.backends.torch._distributed.sharding import is_sharded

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

    def read(self, parameters: Iterable[Any] = ()) -> dict[str, Any]:
        """What was saved in parts is sharded like a parameter of its shape; the rest is whole."""
        models = {it.shape: it for it in parameters if is_sharded(it)}
        tensors = {
            name: torch.empty_like(models[it.size], dtype=it.properties.dtype)
            if len(it.chunks) > 1 and it.size in models
            else torch.empty(it.size, dtype=it.properties.dtype)
            for name, it in self._layout.items()
        }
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
