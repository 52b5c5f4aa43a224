"""Weights alone: read from a checkpoint or a safetensors file, and written to the latter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hookcore._checkpoint.contents import check_backend, read_part, reading
from hookcore._checkpoint.manifest import sync
from hookcore._checkpoint.store import locate
from hookcore._contracts.errors import CheckpointError
from hookcore._contracts.protocols import Engine, Writer

AVERAGE_KEY = "averaged weights"
"""The key under which a hook's state offers weights to `ema=True` and `export --ema`."""


def read_weights(path: Path, engine: Engine, *, ema: bool) -> dict[str, Any]:
    from hookcore._checkpoint.foreign import foreign_file, read_foreign

    if (foreign := foreign_file(path)) or path.is_file():
        if ema:
            raise CheckpointError(f"{path} is one set of weights; ema=True needs a checkpoint.")
        if foreign:
            return read_foreign(foreign, engine.name, engine.weights.tensors())
        try:
            return engine.writer.from_safetensors(path)
        except Exception as error:  # the library has no common base class for its errors
            raise CheckpointError(f"{path} cannot be read as safetensors: {error}") from error
    folder = locate(path)
    check_backend(folder, engine)
    return weights_in(folder, engine.writer, ema=ema)


def weights_in(folder: Path, writer: Writer, *, ema: bool) -> dict[str, Any]:
    """The weights in a verified checkpoint, on the host."""
    with reading(folder):
        weights = writer.read(folder, "model")
        if not ema:
            return weights
        hooks = read_part(folder, "state", writer, None, only=("hooks",))["hooks"]
    for state in hooks.values():
        if isinstance(state, dict) and state.get(AVERAGE_KEY):
            return {**weights, **state[AVERAGE_KEY]}
    raise CheckpointError(f"{folder} has no EMA weights: the run had no ModelEmaHook.")


def write_weights(tensors: dict[str, Any], path: Path | None, writer: Writer) -> None:
    """Write a safetensors file that appears whole or not at all."""
    if path is None:
        writer.to_safetensors(tensors, None)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        writer.to_safetensors(tensors, partial)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
