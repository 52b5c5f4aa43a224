"""Checkpoints that a hook asks for by name. They are single files, which nothing prunes.

On PyTorch they are `torch.save` files, as in the three systems; elsewhere, safetensors of the
weights. `load_weights` reads both.
"""

from __future__ import annotations

import importlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, CheckpointError, UnsupportedError, tools
from hookcore._checkpoint.restart import note_written
from hookcore._run.run import run_of


def torch() -> Any:
    """Only hooks that were written for PyTorch come here."""
    return importlib.import_module("torch")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """A path to write to. It is this process's own, and has the ending of `path`."""
    target = Path(path)
    with tools.replacing(target, f".{uuid.uuid4().hex}{target.suffix}") as draft:
        yield str(draft)


def save(contents: Any, path: str | os.PathLike[str]) -> None:
    with replacing(path) as temporary:
        torch().save(contents, temporary)


def load(path: str | os.PathLike[str]) -> Any:
    """Tensors, arrays and plain data, without running code from the file."""
    import numpy as np

    if not os.path.isfile(path):
        raise CheckpointError(f"There is no checkpoint at {path}.")
    kinds = [type(np.dtype(it)) for it in "?bBhHiIlLqefd"]
    makers = [np.zeros(1).__reduce__()[0], np.float32().__reduce__()[0]]
    with torch().serialization.safe_globals([np.ndarray, np.dtype, *kinds, *makers]):
        return torch().load(path, map_location="cpu", weights_only=True)


def is_pickled(trainer: BaseTrainer) -> bool:
    is_sharded = run_of(trainer).state.engine.weights.forward_communicates
    return trainer.backend == "torch" and not is_sharded


def save_named(
    trainer: BaseTrainer,
    path: str | os.PathLike[str],
    contents: Callable[[dict[str, Any]], Any] = dict,
) -> None:
    """Write what `contents` makes of the weights. Only a sharded model needs all ranks' calls."""
    if not is_pickled(trainer):
        trainer.save_weights(path)
    elif trainer.is_main:
        save(contents(weights_of(trainer)), path)
        if trainer.work_dir is not None:
            note_written(trainer.work_dir, Path(path).absolute())


def weights_of(trainer: BaseTrainer) -> dict[str, Any]:
    tensors = run_of(trainer).state.engine.weights.tensors()
    return {name: it.detach().to("cpu", copy=True) for name, it in tensors.items()}


def states_of(**things: Any) -> dict[str, Any]:
    return {name: it.state_dict() for name, it in things.items() if hasattr(it, "state_dict")}


def link(path: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    own = Path(path)
    own.parent.mkdir(parents=True, exist_ok=True)
    own.unlink(missing_ok=True)
    try:
        own.symlink_to(os.path.relpath(target, own.parent))
    except OSError as error:  # Windows without the privilege, and some network file systems
        if os.path.isdir(target):
            raise UnsupportedError(
                f"{own} must be a symbolic link to the folder {target}, and none can be made "
                f"here ({error}). On Windows, Developer Mode allows them."
            ) from error
        shutil.copyfile(target, own)
