"""Tensors in safetensors files; sharded ones through torch.distributed.checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hookcore import CheckpointError
from hookcore._io.tensor_files import NothingToWrite, ReusesBuffers, write_safetensors
from hookcore.backends.torch import _private
from hookcore.backends.torch._distributed.sharding import is_sharded, local, whole
from hookcore.backends.torch._distributed.shards import Shards
from hookcore.backends.torch._ranks import host_group
from hookcore.backends.torch._transfers import pinned_like
from hookcore.engine import Communicator, PendingWrite, Writer

_CPU = torch.device("cpu")
_METADATA = {"format": "pt"}  # transformers asks for it
_EXTRA = "checksum of "
_INDICES, _FORM = " (sparse indices)", " (sparse form)"


class TorchWriter(ReusesBuffers, Writer):
    def __init__(
        self,
        ranks: Communicator,
        device: torch.device = _CPU,
        *,
        sharded: Callable[[], Mapping[str, Any]] | None = None,
        extra_state: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """`sharded` gives the tensors of a model that is. `extra_state` gives a checksum for
        each entry of the model's `state_dict` that is no tensor."""
        super().__init__(ranks)
        self._device, self._sharded, self._extra_state = device, sharded, extra_state
        # Its own group, because the writer's thread talks while the training thread does.
        self._group = host_group("checkpoints") if sharded and ranks.world_size > 1 else None

    def snapshot(
        self, folder: Path, stem: str, tensors: dict[str, Any], *, shared: bool
    ) -> PendingWrite:
        if shared and self._group is not None and any(map(is_sharded, tensors.values())):
            copies = {name: it.detach().to("cpu", copy=True) for name, it in tensors.items()}
            return _ShardedWrite(copies, folder / stem, self._group, self._device)
        tensors = dict(it for name, tensor in tensors.items() for it in _stored(name, tensor))
        if shared and self._ranks.rank != 0:
            return NothingToWrite()
        copies = self.copies(stem, tensors, _copy)
        # The device copies in the order of its work, so training cannot overtake these.
        on_gpu = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
        events = [torch.cuda.current_stream(device).record_event() for device in on_gpu]
        return _Write(copies, folder / f"{stem}.safetensors", events)

    def read(self, folder: Path, stem: str) -> dict[str, Any]:
        if (folder / stem).is_dir():
            return Shards(folder / stem).read()
        tensors = _read(folder / f"{stem}.safetensors")
        for name in [it for it in tensors if it + _INDICES in tensors]:
            indices, (is_coalesced, *shape) = (
                tensors.pop(name + _INDICES),
                tensors.pop(name + _FORM).tolist(),
            )
            tensors[name] = torch.sparse_coo_tensor(
                indices,
                tensors[name],
                shape,
                check_invariants=True,
                is_coalesced=bool(is_coalesced),
            )
        return tensors

    def read_own(self, folder: Path, stem: str, *, is_model: bool) -> dict[str, Any]:
        if self._sharded is None or not (folder / stem).is_dir():
            return self.read(folder, stem)
        shards = Shards(folder / stem)
        return shards.unread() if is_model else shards.read(self._sharded())

    def to_safetensors(self, tensors: dict[str, Any], path: Path | None) -> None:
        copies = {}
        for name, tensor in tensors.items():
            tensor = _dense(torch.as_tensor(tensor))
            if path is not None:
                copies[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if path is not None:
            extra = {_EXTRA + name: str(it) for name, it in self._extra_state().items()}
            write_safetensors(save_file, copies, path, _METADATA | extra)

    def from_safetensors(self, path: Path) -> dict[str, Any]:
        with safe_open(path, "pt") as file:
            noted = file.metadata() or {}
        for name, checksum in self._extra_state().items():
            if noted.get(_EXTRA + name, str(checksum)) != str(checksum):
                raise CheckpointError(
                    f"it holds only tensors, and the saved model had another {name} than this "
                    "one. Save and load the model's state_dict(); or, for the tensors alone, call "
                    "trainer.set_weights(safetensors.torch.load_file(path))."
                )
        return _read(path)


def _read(path: Path) -> dict[str, Any]:
    # Copied out of the mapped file, which pruning may delete while an optimizer holds them.
    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def _stored(name: str, tensor: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """A sparse one entry by entry: added up, a sparse momentum would round otherwise."""
    if not tensor.is_sparse:
        return [(name, _dense(tensor))]
    indices, values = _private.entries_of(tensor.detach())
    form = torch.tensor([tensor.is_coalesced(), *tensor.shape], dtype=torch.int64)
    return [(name, values), (name + _INDICES, indices), (name + _FORM, form)]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = whole(tensor.detach())
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _copy(tensor: torch.Tensor, buffer: torch.Tensor | None) -> torch.Tensor:
    """A contiguous copy on the host. Tied weights get one each, as safetensors requires."""
    if buffer is None:
        buffer = (
            pinned_like(tensor)
            if tensor.is_cuda
            else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        )
    return buffer.copy_(tensor, non_blocking=tensor.is_cuda)


def _first_nonfinite(tensors: dict[str, Any], names: Collection[str]) -> str | None:
    for name, tensor in tensors.items():
        is_float = tensor.is_floating_point() and tensor.element_size() > 1
        if name in names and is_float and local(tensor).numel():
            # NaN spreads to both ends, and this needs no temporary of the tensor's size.
            lowest, highest = local(tensor).aminmax()
            if not (lowest.isfinite() and highest.isfinite()):
                return name
    return None


class _Write:
    def __init__(self, tensors: dict[str, torch.Tensor], path: Path, events: list[Any]) -> None:
        self._tensors, self._path, self._events = tensors, path, events

    def write(self) -> None:
        for event in self._events:
            event.synchronize()
        write_safetensors(save_file, self._tensors, self._path, _METADATA)

    def nonfinite(self, names: Collection[str]) -> str | None:
        return _first_nonfinite(self._tensors, names)


class _ShardedWrite:
    def __init__(
        self, tensors: dict[str, Any], folder: Path, group: Any, device: torch.device
    ) -> None:
        self._tensors, self._folder, self._group, self._device = tensors, folder, group, device

    def write(self) -> None:
        import torch.distributed.checkpoint as dcp

        if self._device.type != "cpu":  # DCP waits for this thread's, which starts as the first
            torch.accelerator.set_device_index(self._device)
        # Safetensors shards, since the default format's index is a pickle. Without
        # save_distributed, all ranks would silently write over one file.
        storage = dcp.HuggingFaceStorageWriter(str(self._folder), save_distributed=True)
        try:
            dcp.save(self._tensors, storage_writer=storage, process_group=self._group)
        except dcp.CheckpointException as error:  # not even an Exception
            causes = [f"rank {rank}: {cause!r}" for rank, (cause, _) in error.failures.items()]
            raise CheckpointError(f"Could not write {self._folder}: {'; '.join(causes)}") from error

    def nonfinite(self, names: Collection[str]) -> str | None:
        return _first_nonfinite(self._tensors, names)
