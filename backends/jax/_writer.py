"""Arrays in orbax checkpoints."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.flax import load_file
from safetensors.numpy import save_file

from hookcore.backends.jax._placement import whole
from hookcore.backends.jax._structure import is_key
from hookcore.engine import NothingToWrite, PendingWrite, ReusesBuffers, Writer, write_safetensors

_BARRIER_SECONDS = 600


class JaxWriter(ReusesBuffers, Writer):
    def snapshot(
        self, folder: Path, stem: str, tensors: dict[str, Any], *, shared: bool
    ) -> PendingWrite:
        arrays = {
            name: jax.random.key_data(it) if is_key(it) else it for name, it in tensors.items()
        }
        # Orbax refuses arrays with no elements.
        empty = {name: [it.shape, it.dtype.name] for name, it in arrays.items() if it.size == 0}
        arrays = {name: array for name, array in arrays.items() if name not in empty}
        spans = any(
            not (it.is_fully_addressable or it.is_fully_replicated) for it in arrays.values()
        )
        listed = empty if self._ranks.rank == 0 or not shared else {}
        if shared and spans:
            return self._from_every_process(folder / stem, arrays, listed)
        if shared and self._ranks.rank != 0:
            return NothingToWrite()
        for array in arrays.values():
            array.copy_to_host_async()
        copies = self.copies(stem, arrays, _copy)

        def save() -> None:
            with self._own_checkpointer() as checkpointer:
                checkpointer.save(folder / stem, copies)

        return _Write(folder / stem, save if copies else None, copies, listed)

    def _from_every_process(
        self, path: Path, arrays: dict[str, Any], empty: dict[str, Any]
    ) -> PendingWrite:
        """Each process writes its shards. Orbax must start that on the training thread."""
        import orbax.checkpoint as ocp

        copies = {
            name: np.array(array) if array.is_fully_addressable else jnp.copy(array)
            for name, array in arrays.items()
        }
        checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), _BARRIER_SECONDS)
        checkpointer.save(path, copies)
        return _Write(path, checkpointer.close, copies, empty)

    def _own_checkpointer(self) -> Any:
        """One that involves no other process."""
        import orbax.checkpoint as ocp

        rank = self._ranks.rank
        alone = ocp.options.MultiprocessingOptions(
            primary_host=rank, active_processes={rank}, barrier_sync_key_prefix=f"rank{rank}"
        )
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        return ocp.Checkpointer(handler, multiprocessing_options=alone)

    def read(self, folder: Path, stem: str) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        arrays = {}
        if (folder / stem).exists():
            with self._own_checkpointer() as checkpointer:
                names = checkpointer.metadata(folder / stem).item_metadata.keys()
                # As NumPy, so that the devices that wrote them need not exist.
                on_host = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
                arrays = checkpointer.restore(
                    folder / stem, args=ocp.args.PyTreeRestore(restore_args=on_host)
                )
        if _list_of_empty(folder / stem).exists():
            for name, (shape, dtype) in json.loads(
                _list_of_empty(folder / stem).read_text()
            ).items():
                arrays[name] = np.zeros(shape, jnp.dtype(dtype))
        return {name: np.asarray(array) for name, array in arrays.items()}

    def to_safetensors(self, tensors: dict[str, Any], path: Path | None) -> None:
        arrays = {name: _copy(array, None) for name, array in tensors.items()}
        if path is not None:
            write_safetensors(save_file, arrays, path)

    def from_safetensors(self, path: Path) -> dict[str, Any]:
        return dict(load_file(path))


def _list_of_empty(path: Path) -> Path:
    return path.with_name(f"{path.name}.empty.json")


def _copy(array: Any, buffer: Any) -> Any:
    if buffer is None:
        return np.array(whole(array), order="C")
    np.copyto(buffer, whole(array))
    return buffer


class _Write:
    def __init__(
        self,
        path: Path,
        finish: Callable[[], None] | None,
        arrays: dict[str, Any],
        empty: dict[str, Any],
    ) -> None:
        self._path, self._finish, self._arrays, self._empty = path, finish, arrays, empty

    def write(self) -> None:
        if self._finish is not None:
            self._finish()
        if self._empty:
            _list_of_empty(self._path).write_text(json.dumps(self._empty))

    def nonfinite(self, names: Collection[str]) -> str | None:
        for name, array in self._arrays.items():
            parts = (
                [it.data for it in array.addressable_shards]
                if isinstance(array, jax.Array)
                else [array]
            )
            if name in names and not all(np.isfinite(np.asarray(part)).all() for part in parts):
                return name
        return None
