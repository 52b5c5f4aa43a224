"""Hugging Face's folders of weights, and the hooks' average in a host's checkpoint."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hookcore._checkpoint.codec import decode
from hookcore._checkpoint.foreign import foreign_file, read_torch_tensors
from hookcore._checkpoint.manifest import MANIFEST
from hookcore._checkpoint.store import step_of, store_at
from hookcore._contracts.errors import CheckpointError, abridge

AVERAGE_KEY = "averaged weights"
"""The key under which a hook's state offers weights to `ema=True` and `export --ema`."""

_INDEX, _ADAPTER = ".index.json", "adapter_model"
_NAMES = [
    name + ending
    for name in (
        *("model.safetensors", "diffusion_pytorch_model.safetensors", f"{_ADAPTER}.safetensors"),
        *("pytorch_model.bin", "diffusion_pytorch_model.bin", f"{_ADAPTER}.bin"),
    )
    for ending in ("", _INDEX)
]
_STATE_FILE, _STATE_KEY = "hookcore.pt", "hookcore"
"""Where the hooks' state is in a checkpoint of transformers, and in one of Lightning."""


def weights_file(path: Path) -> Path | None:
    """The file, or the index of shards, that `path` stands for. None for hookcore's own folders."""
    if path.is_dir():
        # A hook may have put such files into a run's folder, or into one of its checkpoints.
        if store_at(path).steps() or step_of(path.name) is not None or _has_our_manifest(path):
            return None
        if found := _file_in(path) or _newest_checkpoints_file(path):
            return found
    return foreign_file(path) or (path if path.is_file() else None)


def _has_our_manifest(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and (folder / "state.json").exists()


def _file_in(folder: Path) -> Path | None:
    if found := next((folder / it for it in _NAMES if (folder / it).is_file()), None):
        return found
    # peft gives each adapter but "default" a folder of its own.
    adapters = {it.parent for it in folder.glob(f"*/{_ADAPTER}.*")}
    adapters = {it for it in adapters if not (it / "trainer_state.json").exists()}
    if len(adapters) > 1:
        names = abridge(it.name for it in adapters)
        raise CheckpointError(f"{folder} holds several adapters ({names}). Give one's folder.")
    return _file_in(adapters.pop()) if adapters and not any(folder.glob("checkpoint-*")) else None


def _newest_checkpoints_file(output_dir: Path) -> Path | None:
    """transformers writes `trainer_state.json` last, so a folder without it is not whole."""
    whole = {
        int(match[1]): it.parent
        for it in output_dir.glob("checkpoint-*/trainer_state.json")
        if (match := re.fullmatch(r"checkpoint-(\d+)", it.parent.name))
    }
    return _file_in(whole[max(whole)]) if whole else None


def shards_of(file: Path) -> dict[Path, list[str]]:
    """The files that an index lists, each with its names; otherwise `file` itself."""
    if not file.name.endswith(_INDEX):
        return {file: []}
    places, shards = _json_in(file).get("weight_map"), dict[Path, list[str]]()
    if not (isinstance(places, dict) and places):
        raise CheckpointError(f'{file} is damaged: it has no "weight_map".')
    for name, shard in places.items():
        if not isinstance(shard, str) or re.search(r"[/\\:\0]", shard):
            raise CheckpointError(f"{file} is unsafe: {shard!r} is no file in its folder.")
        shards.setdefault(file.with_name(shard or "_"), []).append(name)
    if missing := [it.name for it in shards if not it.is_file()]:
        raise CheckpointError(f"{file.parent} is not whole: it lacks {abridge(missing)}.")
    return shards


def adapter_config(file: Path) -> dict[str, Any]:
    config = file.with_name("adapter_config.json")
    return _json_in(config) if is_adapter(file) and config.is_file() else {}


def is_adapter(file: Path) -> bool:
    return file.name.startswith(_ADAPTER)


def _json_in(file: Path) -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is damaged: {error}") from None
    if not isinstance(found, dict):
        raise CheckpointError(f"{file} is damaged: it holds no JSON object.")
    return found


# The average


def average_beside(file: Path, given: Path) -> dict[str, Any]:
    """As NumPy arrays under the model's own names. `given` is the path that has led to `file`."""
    folders = [file.parent, *[file.parent.parent] * is_adapter(file)]
    is_hosts = file.name in _NAMES
    state = next((it / _STATE_FILE for it in folders if (it / _STATE_FILE).is_file()), None)
    if is_hosts and state:
        average = read_torch_tensors(state, _average_in)
    elif not is_hosts and _is_archive(file):
        average = read_torch_tensors(file, lambda it: _average_in(it.get(_STATE_KEY)))
    else:
        raise CheckpointError(
            f"{given} is one set of weights; ema=True needs a checkpoint that has the hooks' state."
        )
    if not average:
        raise CheckpointError(
            f"{given} has no EMA weights; ema=True needs a checkpoint of a run with a ModelEmaHook."
        )
    return average


def _is_archive(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"PK\3\4"


def _average_in(state: Any) -> dict[str, Any]:
    if state is None:
        return {}
    shared = state["shared"]
    hooks = json.loads(shared["json"])["hooks"]
    states = decode(hooks, None, lambda key, _: shared["tensors"][key]).values()
    return main_average(states)


def main_average(states: Iterable[Any]) -> dict[str, Any]:
    """Of the hooks' averages the one that is evaluated, which is the last lent; else the first."""
    offers = [it for it in states if _has_average(it)]
    chosen = [it for it in offers if it.get("evaluated") is True][-1:] or offers
    return chosen[0][AVERAGE_KEY] if chosen else {}


def _has_average(state: Any) -> bool:
    return isinstance(state, dict) and bool(state.get(AVERAGE_KEY))


def averaged(weights: Mapping[str, Any], average: Mapping[str, Any], file: Path) -> dict[str, Any]:
    """`weights` with the average's values, where there is no model to say which name is which."""
    if is_adapter(file):
        return _averaged_adapter(weights, average, file)
    import numpy as np

    known = [it for name, it in average.items() if name in weights]
    others = {name: it for name, it in average.items() if name not in weights}
    # A file has only one of the names of a tied weight.
    renamed = [k for k, it in others.items() if not any(np.array_equal(it, own) for own in known)]
    if not renamed:
        return {name: average.get(name, it) for name, it in weights.items()}
    sizes = [sum(int(np.prod(it.shape)) for it in own.values()) for own in (average, weights)]
    if sizes[0] < sizes[1]:
        raise _unmatched(file, renamed)
    return dict(average)  # `from_pretrained` takes the model's own names too


def _averaged_adapter(
    weights: Mapping[str, Any], average: Mapping[str, Any], file: Path
) -> dict[str, Any]:
    """In the model, each name has the adapter's as one more part. A layer that is trained whole
    has a copy under `modules_to_save`, and prompt tuning keeps its prompts in an encoder."""
    adapter = "default" if file.with_name(_STATE_FILE).is_file() else file.parent.name
    part = re.compile(rf"(\.modules_to_save|\.token_adapter(?=\.))?\.{re.escape(adapter)}(?=\.|$)")
    own = {part.sub("", name, count=1): it for name, it in average.items() if part.search(name)}
    if own.keys() == {"prompt_encoder.embedding.weight"}:
        own = {"prompt_embeddings": own["prompt_encoder.embedding.weight"]}
    found, used = dict(weights), set()
    for name in weights:
        spellings = (name, name.removeprefix("base_model.model."), name.removesuffix(".weight"))
        for spelling in (*spellings, f"{name}.weight", name.replace(".token_adapter.", ".")):
            if (it := own.get(spelling, average.get(spelling))) is not None:
                found[name] = it
                used.add(spelling)
                break
    reshaped = [name for name in weights if tuple(found[name].shape) != tuple(weights[name].shape)]
    if left := [*(own.keys() - used), *reshaped] or ([] if used else list(weights)):
        raise _unmatched(file, left)
    return found


def _unmatched(file: Path, names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{file} stores {abridge(names)} in another form than the average, and only the model "
        "knows how. Build it, and call trainer.load_weights(path, ema=True) and save_pretrained."
    )
