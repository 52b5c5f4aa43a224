"""Weights alone: read from a checkpoint or a safetensors file, and written to the latter."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from hookcore._checkpoint.codec import read_plain
from hookcore._checkpoint.contents import check_backend, read_part, reading
from hookcore._checkpoint.manifest import read_manifest
from hookcore._checkpoint.store import locate, store_at
from hookcore._contracts.contents import EVALUATION_WEIGHTS, LEFT_OUT
from hookcore._contracts.errors import CheckpointError, warn
from hookcore._contracts.files import sync
from hookcore._contracts.protocols import Engine, Writer

AVERAGE_KEY = "averaged weights"
"""The key under which a hook's state offers weights to `ema=True` and `export --ema`."""


class Found(NamedTuple):
    weights: dict[str, Any]
    left_out: dict[str, Any]
    """The checksums of the frozen parameters that the checkpoint does not hold."""


def read_weights(path: Path, engine: Engine, *, ema: bool, best: bool) -> Found:
    from hookcore._checkpoint.foreign import foreign_file, read_foreign

    if (foreign := foreign_file(path)) or path.is_file():
        if ema or best:
            option = "ema" if ema else "best"
            raise CheckpointError(
                f"{path} is one set of weights; {option}=True needs a checkpoint."
            )
        if foreign:
            return Found(read_foreign(foreign, engine.name, engine.weights.tensors()), {})
        try:
            return Found(engine.writer.from_safetensors(path), {})
        except Exception as error:  # the library has no common base class for its errors
            raise CheckpointError(f"{path} cannot be read as safetensors: {error}") from error
    folder = choose(path, best=best)
    check_backend(folder, engine)
    return weights_in(folder, engine.writer, ema=ema, best=best)


def choose(path: Path, *, best: bool) -> Path:
    """The checkpoint at `path`, or the newest or best of the run there."""
    return store_at(path).best() if best and store_at(path).steps() else locate(path)


def weights_in(folder: Path, writer: Writer, *, ema: bool, best: bool) -> Found:
    """The weights in a verified checkpoint, on the host."""
    manifest = read_manifest(folder)
    score = (manifest.get("score") or {}) if best else {}
    # Version 1 did not record whose weights were evaluated.
    is_unsure = best and manifest["format_version"] == 1 and not ema
    with reading(folder):
        weights = writer.read(folder, manifest.get("weights", "model"))
        plain = read_plain(folder, "state")[0]
        left_out = plain.get(LEFT_OUT, {})
        if not (ema or is_unsure or "weights of" in score or plain.get(EVALUATION_WEIGHTS)):
            return Found(weights, left_out)
        parts = read_part(folder, "state", writer, None, only=("hooks", EVALUATION_WEIGHTS))
    weights |= parts.get(EVALUATION_WEIGHTS, {})
    averages = {
        name: state[AVERAGE_KEY]
        for name, state in parts["hooks"].items()
        if isinstance(state, dict) and state.get(AVERAGE_KEY)
    }
    if "weights of" in score and (not ema or score["weights of"] in averages):
        if score["weights of"] not in averages:
            raise CheckpointError(
                f"The score of {folder} was earned by weights that a hook lent with evaluate_with, "
                f"and did not save under {AVERAGE_KEY!r}. "
                "Without best, its path loads the model's own."
            )
        weights |= averages[score["weights of"]]
    elif averages and (ema or (is_unsure and not score.get("metric", "").startswith("train/"))):
        if is_unsure:
            warn(f"{folder} does not say which weights were evaluated. Taking the average.")
        weights |= next(iter(averages.values()))
    elif ema:
        raise CheckpointError(f"{folder} has no EMA weights: the run had no ModelEmaHook.")
    return Found(weights, left_out)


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
