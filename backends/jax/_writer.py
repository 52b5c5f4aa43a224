"""Arrays in orbax checkpoints."""

from __future__ import annotations

import inspect
import json
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.flax import load_file
from safetensors.numpy import save_file

from hookcore._io.tensor_files import NothingToWrite, ReusesBuffers, write_safetensors
from hookcore.backends.jax._model.structure import is_key
from hookcore.backends.jax._ranks import time_out
from hookcore.backends.jax._sharding.placement import instead_of_set_mesh, whole
from hookcore.backends.jax._sharding.unread import Unread
from hookcore.engine import PendingWrite, Writer

_OF_OPTIMIZERS = re.compile(r"\d+\.optimizers\.")


class JaxWriter(ReusesBuffers, Writer):
    sharded: Callable[[], dict[str, Any]] = dict
    """Gives the model's sharded arrays. What is like one of them is read in shards."""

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
            with (
                _without_patterns(folder) as place,
                self._own_checkpointer(is_for_snapshot=True) as checkpointer,
            ):
                checkpointer.save(place / stem, copies)

        return _Write(folder / stem, save if copies else None, copies, _is_finite_on_host, listed)

    def _from_every_process(
        self, path: Path, arrays: dict[str, Any], empty: dict[str, Any]
    ) -> PendingWrite:
        """Each process writes its shards. Orbax must start that on the training thread."""
        import orbax.checkpoint as ocp

        # Orbax has the shards on the host when `save` returns, so training may then donate them.
        copies = {k: np.array(it) if it.is_fully_addressable else it for k, it in arrays.items()}
        with instead_of_set_mesh(None):
            checks = {
                name: [_is_finite(shard.data) for shard in it.addressable_shards]
                for name, it in arrays.items()
            }
        with ExitStack() as opened:
            place = opened.enter_context(_without_patterns(path.parent))
            checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(), time_out())
            checkpointer.save(place / path.name, copies)
            opened.callback(checkpointer.close)
            return _Write(path, opened.pop_all().close, checks, all, empty)

    def _own_checkpointer(self, *, is_for_snapshot: bool = False) -> Any:
        """One that involves no other process."""
        import orbax.checkpoint as ocp

        rank = self._ranks.rank
        alone = ocp.options.MultiprocessingOptions(
            primary_host=rank, active_processes={rank}, barrier_sync_key_prefix=f"rank{rank}"
        )
        options: dict[str, Any] = {"multiprocessing_options": alone}
        if is_for_snapshot:
            options["type_handler_registry"] = _without_copies()
        handler = ocp.PyTreeCheckpointHandler(**options)
        return ocp.Checkpointer(handler, multiprocessing_options=alone)

    def read(self, folder: Path, stem: str) -> dict[str, Any]:
        return self._read(folder, stem, lambda key: False)

    def read_own(self, folder: Path, stem: str, *, is_model: bool) -> dict[str, Any]:
        # Only the weights and the optimizers know what to do with an `Unread`.
        return self._read(folder, stem, lambda key: is_model or bool(_OF_OPTIMIZERS.match(key)))

    def _restore(self, folder: Path, stem: str, how: dict[str, Any], keys: list[str]) -> Any:
        import orbax.checkpoint as ocp

        wanted = {key: how[key] for key in keys}
        some = {"item": dict.fromkeys(keys, 0), "partial_restore": True} if wanted != how else {}
        with _without_patterns(folder) as place, self._own_checkpointer() as checkpointer:
            arguments = ocp.args.PyTreeRestore(restore_args=wanted, **some)
            return checkpointer.restore(place / stem, args=arguments)

    def _read(self, folder: Path, stem: str, can_wait: Callable[[str], bool]) -> dict[str, Any]:
        import orbax.checkpoint as ocp

        arrays: dict[str, Any] = {}
        if (folder / stem).exists():
            with _without_patterns(folder) as place, self._own_checkpointer() as checkpointer:
                stored = checkpointer.metadata(place / stem).item_metadata
            how = _how_to_read(stored, {} if stem.startswith("rank-") else self.sharded())
            read = partial(self._restore, folder, stem, how)
            arrays = {
                key: Unread(key, tuple(stored[key].shape), stored[key].dtype, read)
                for key, it in how.items()
                if isinstance(it, ocp.ArrayRestoreArgs) and can_wait(key)
            }
            if rest := [key for key in how if key not in arrays]:
                arrays |= read(rest)
        if _list_of_empty(folder / stem).exists():
            for name, (shape, dtype) in json.loads(
                _list_of_empty(folder / stem).read_text()
            ).items():
                arrays[name] = np.zeros(shape, jnp.dtype(dtype))
        return {
            k: it if isinstance(it, jax.Array | Unread) else np.asarray(it)
            for k, it in arrays.items()
        }

    def to_safetensors(self, tensors: dict[str, Any], path: Path | None) -> None:
        arrays = {name: _copy(array, None) for name, array in tensors.items()}
        if path is not None:
            write_safetensors(save_file, arrays, path, {"format": "flax"})

    def from_safetensors(self, path: Path) -> dict[str, Any]:
        return dict(load_file(path))


@contextmanager
def _without_patterns(folder: Path) -> Iterator[Path]:
    """Orbax looks for its parts with `glob`, and does not escape the folder's path."""
    if not set("[*?") & set(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="hookcore-") as temporary:
        link = Path(temporary, "checkpoint")
        link.symlink_to(folder.absolute(), target_is_directory=True)
        yield link


def _without_copies() -> Any:
    """Orbax would copy the snapshot, which nothing changes while it is written."""
    from orbax.checkpoint import type_handlers

    has_choice = "deepcopy_host_arrays" in inspect.signature(type_handlers.NumpyHandler).parameters
    handler = type_handlers.NumpyHandler(**{"deepcopy_host_arrays": False} if has_choice else {})
    of_jax = type_handlers.get_type_handler(jax.Array)  # without one it logs a warning
    return type_handlers.create_type_handler_registry((np.ndarray, handler), (jax.Array, of_jax))


def _how_to_read(stored: Any, sharded: dict[str, Any]) -> dict[str, Any]:
    """Moments and averages have their parameter's shape. Their owners move any that fit badly."""
    import orbax.checkpoint as ocp

    by_shape = {it.shape: it for it in sharded.values()}
    wanted = {}
    for name in stored.keys():  # noqa: SIM118  # it is no dict
        shape = tuple(stored[name].shape)
        like = sharded.get(name, by_shape.get(shape))
        if like is not None and like.shape == shape and stored[name].dtype.kind not in "biu":
            wanted[name] = ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=shape)
        else:  # as NumPy, so that the devices that wrote it need not exist
            wanted[name] = ocp.RestoreArgs(restore_type=np.ndarray)
    return wanted


def _list_of_empty(path: Path) -> Path:
    return path.with_name(f"{path.name}.empty.json")


def _copy(array: Any, buffer: Any) -> Any:
    if buffer is None:
        return np.array(whole(array), order="C")
    np.copyto(buffer, whole(array))
    return buffer


@jax.jit
def _is_finite(array: Any) -> Any:
    return jnp.isfinite(array).all()


def _is_finite_on_host(array: Any) -> bool:
    return bool(np.isfinite(array).all())


class _Write:
    def __init__(
        self,
        path: Path,
        finish: Callable[[], None] | None,
        kept: dict[str, Any],
        is_finite: Callable[[Any], bool],
        empty: dict[str, Any],
    ) -> None:
        """`kept` has, for each array, what `is_finite` needs."""
        self._path, self._finish, self._empty = path, finish, empty
        self._kept, self._is_finite = kept, is_finite

    def write(self) -> None:
        if self._finish is not None:
            self._finish()
        if self._empty:
            _list_of_empty(self._path).write_text(json.dumps(self._empty))

    def nonfinite(self, names: Collection[str]) -> str | None:
        wanted = ((name, it) for name, it in self._kept.items() if name in names)
        return next((name for name, it in wanted if not self._is_finite(it)), None)
