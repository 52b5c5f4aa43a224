"""Weights alone: read from a checkpoint or a safetensors file, and written to the latter."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from hookcore._checkpoint.codec import read_plain
from hookcore._checkpoint.contents import check_backend, read_part, reading
from hookcore._checkpoint.foreign import foreign_file, read_foreign
from hookcore._checkpoint.manifest import MANIFEST, read_manifest
from hookcore._checkpoint.pretrained import (
    AVERAGE_KEY,
    adapter_config,
    average_beside,
    averaged,
    main_average,
    shards_of,
    weights_file,
)
from hookcore._checkpoint.store import locate, step_of, store_at
from hookcore._contracts.contents import EVALUATION_WEIGHTS, LEFT_OUT
from hookcore._contracts.errors import CheckpointError, abridge, warn
from hookcore._contracts.protocols import Engine, Writer
from hookcore._io.files import replacing

_FORMATS = {"pt": "torch", "paddle": "paddle", "pd": "paddle", "flax": "jax"}


class Found(NamedTuple):
    weights: dict[str, Any]
    left_out: dict[str, Any]
    """The checksums of the frozen parameters that the checkpoint does not hold."""
    extra: Mapping[str, Any] = MappingProxyType({})
    """What else the model has had in its state."""
    covers: Collection[str] | None = None
    """The model's names that the weights are meant for, if not all."""


def read_weights(path: Path, engine: Engine, *, ema: bool, best: bool, strict: bool) -> Found:
    if (file := weights_file(path)) is None:
        folder = choose(path, best=best)
        check_backend(folder, engine)
        return weights_in(folder, engine.writer, ema=ema, best=best)
    average, own = _average_for(file, path, ema=ema, best=best), engine.weights
    weights = _read_shards(file, engine.name, engine.writer, engine)
    config = adapter_config(file) if strict else {}
    try:
        weights, covers = own.renamed(weights, file.parent.name, config)
    except CheckpointError as error:
        raise CheckpointError(f"{path} {error}") from None
    if average and average.keys().isdisjoint(own.tensors()):
        raise CheckpointError(f"The average in {path} is another model's: {abridge(average)}.")
    names = own.tensors().keys()  # on JAX a tied weight is there under one name alone
    aliases = {alias: name for alias, name in own.aliases().items() if alias in names}
    return Found(_tied(weights, aliases) | _tied(average, aliases), {}, covers=covers)


def weights_as_stored(
    file: Path, given: Path, writer: Writer, *, ema: bool, best: bool
) -> dict[str, Any]:
    """PyTorch's weights in a `weights_file`, under the file's names."""
    average = _average_for(file, given, ema=ema, best=best)
    weights = _read_shards(file, "torch", writer, None)
    return averaged(weights, average, file) if average else weights


def _average_for(file: Path, given: Path, *, ema: bool, best: bool) -> dict[str, Any]:
    if best:
        raise CheckpointError(
            f"{given} is one set of weights; best=True needs a checkpoint of hookcore's own. Of a "
            "host's, give the best one's path, with ema=True if its average was evaluated."
        )
    return average_beside(file, given) if ema else {}


def _read_shards(file: Path, backend: str, writer: Writer, engine: Engine | None) -> dict[str, Any]:
    weights: dict[str, Any] = {}
    for shard, names in shards_of(file).items():
        found = _read_file(shard, backend, writer, engine)
        if missing := set(names) - found.keys():
            raise CheckpointError(f"{shard} lacks {abridge(missing)}, which its index lists.")
        weights |= {name: found[name] for name in names or found}
    return weights


def _read_file(path: Path, backend: str, writer: Writer, engine: Engine | None) -> dict[str, Any]:
    if foreign_file(path):
        return read_foreign(path, backend, engine.weights.tensors() if engine else ())
    try:
        weights, maker = writer.from_safetensors(path), _backend_of(path)
    except Exception as error:  # the library has no common base class for its errors
        raise CheckpointError(f"{path} cannot be read as safetensors: {error}") from error
    if maker in (None, backend):
        return weights
    if engine is None:
        raise CheckpointError(f"{path} holds {maker} weights, and is a safetensors file already.")
    return _adapted(weights, maker, engine, path)


def _tied(weights: dict[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Hugging Face stores a tied weight under any one of its names."""
    by_first = {aliases.get(name, name): it for name, it in weights.items()}
    return by_first | {k: by_first[it] for k, it in aliases.items() if it in by_first} | weights


def _backend_of(path: Path) -> str | None:
    """None if the file does not say. "format" is what Hugging Face's libraries write."""
    from safetensors import safe_open

    with safe_open(str(path), "numpy") as file:
        return _FORMATS.get((file.metadata() or {}).get("format", ""))


def _adapted(
    weights: dict[str, Any], maker: str | None, engine: Engine, path: Path
) -> dict[str, Any]:
    """Paddle's linear layers hold (inputs, outputs), and PyTorch's and Equinox's the reverse."""
    own = engine.weights.tensors()
    for layer_name, layer in engine.weights.layers().items():
        name = f"{layer_name}.weight".lstrip(".")
        is_linear = any(it.__name__ == "Linear" for it in type(layer).__mro__)
        if not (is_linear and name in weights and name in own and len(weights[name].shape) == 2):
            continue
        rows, columns = weights[name].shape
        if maker == "jax" and rows == columns > 1:
            raise CheckpointError(
                f"{path} is from JAX, where a matrix may have its inputs on either axis, and "
                f"{name} is square. Read the file yourself, and use trainer.set_weights."
            )
        is_other_way = (
            (rows, columns) != tuple(own[name].shape)
            if maker == "jax"
            else "paddle" in (maker, engine.name)
        )
        if is_other_way:
            weights[name] = engine.tensors.to_numpy(weights[name]).T.copy()
    return weights


def choose(path: Path, *, best: bool) -> Path:
    """The checkpoint at `path`, or the newest or best of the run there."""
    is_ours = store_at(path).steps() or step_of(path.name) is not None or (path / MANIFEST).exists()
    if path.is_dir() and not (is_ours or (path / "state.json").exists()):
        raise CheckpointError(
            f"{path} holds no checkpoint and no weights: it has no {MANIFEST}, model.safetensors "
            "or adapter_model.safetensors."
        )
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
        has_more = plain.get(EVALUATION_WEIGHTS) or plain.get("model")
        if not (ema or is_unsure or "weights of" in score or has_more):
            return Found(weights, left_out)
        wanted = ("hooks", "model", EVALUATION_WEIGHTS)
        parts = read_part(folder, "state", writer, None, only=wanted)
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
        weights |= main_average(parts["hooks"].values())
    elif ema:
        raise CheckpointError(f"{folder} has no EMA weights: the run had no ModelEmaHook.")
    return Found(weights, left_out, parts.get("model", {}))


def write_weights(tensors: dict[str, Any], path: Path | None, writer: Writer) -> None:
    """Write a safetensors file that appears whole or not at all."""
    if path is None:
        writer.to_safetensors(tensors, None)
        return
    with replacing(path) as draft:
        writer.to_safetensors(tensors, draft)
