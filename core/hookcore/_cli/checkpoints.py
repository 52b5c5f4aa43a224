"""`hookcore inspect`, `verify` and `export`. None of them changes a run, or takes its lock."""

import argparse
import datetime
import re
import warnings
from pathlib import Path
from typing import Any

from hookcore._checkpoint.live import status_of
from hookcore._checkpoint.manifest import MANIFEST, Manifest, read_manifest, verify
from hookcore._checkpoint.retention import best_first
from hookcore._checkpoint.store import step_of, store_at
from hookcore._checkpoint.writers import writer_of
from hookcore._contracts.config import flattened
from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._contracts.secrets import without_secrets

_RUN = "a run's work_dir, or one checkpoint"
_SET_ASIDE = re.compile(r"(damaged|superseded)-step-.*")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="list a run's checkpoints")
    parser.add_argument("path", type=Path, metavar="RUN", help=_RUN)
    parser.set_defaults(run=_inspect)

    parser = commands.add_parser("verify", help="check every file of a run's checkpoints")
    parser.add_argument("path", type=Path, metavar="RUN", help=_RUN)
    parser.set_defaults(run=_verify)

    parser = commands.add_parser("export", help="write a checkpoint's weights as safetensors")
    parser.add_argument(
        "path",
        type=Path,
        metavar="CHECKPOINT",
        help="a checkpoint, a run for its newest, a Hugging Face folder, or a host's checkpoint",
    )
    parser.add_argument("out", type=Path, metavar="OUT.safetensors")
    parser.add_argument("--ema", action="store_true", help="take ModelEmaHook's average")
    parser.add_argument(
        "--best", action="store_true", help="take the weights that earned the run's best score"
    )
    parser.set_defaults(run=_export)


def _checkpoints_at(path: Path) -> list[Path]:
    if not path.exists():
        raise CheckpointError(f"{path} does not exist.")
    store = store_at(path)
    if steps := store.steps():
        return [store.path(step) for step in steps]
    if (path / MANIFEST).exists() or step_of(path.resolve().name) is not None:
        return [path]
    raise CheckpointError(f"There is no checkpoint in {path}.")


def _inspect(options: argparse.Namespace) -> None:
    if (status := status_of(options.path)) is not None:
        print(_life(status), end="\n\n")
        if not store_at(options.path).steps():
            return print("It has no checkpoint yet.")
    folders = _checkpoints_at(options.path)
    manifests, notes = {}, []
    for folder in folders:
        try:
            manifests[folder] = read_manifest(folder)
        except CheckpointError as fault:
            notes.append(str(fault))
    best = best_first({it["step"]: it for it in manifests.values()})[:1] if folders[1:] else []
    rows = [["checkpoint", "step", "epoch", "backend", "ranks", "size", "score"]]
    rows += [_row(folder, it, it["step"] in best) for folder, it in manifests.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if folders != [options.path]:
        aside = [it.name for it in folders[0].parent.iterdir() if _SET_ASIDE.fullmatch(it.name)]
        notes += [f"Set aside: {name}" for name in sorted(aside)]
    elif manifests:
        files = manifests[options.path]["files"]
        notes += [f"{_size(entry['size']):>10}  {name}" for name, entry in files.items()]
    if config := next(reversed(manifests.values()), {}).get("config"):
        notes += [
            "Config:",
            *(f"  {key}: {it!r}" for key, it in flattened(without_secrets(config)).items()),
        ]
    if status is None and folders != [options.path]:
        notes.append("No run is alive here.")
    if notes:
        print("", *notes, sep="\n")


def _life(status: dict[str, Any]) -> str:
    total, seconds = status["total"], status["seconds left"]
    left = "" if seconds is None else f", {datetime.timedelta(seconds=round(seconds))} left"
    where = f"process {status['process']} on {status['host']}"
    steps = f"{status['step']} of {total}" if total else status["step"]
    return f"The run is alive ({where}), at step {steps}{left}."


def _row(folder: Path, manifest: Manifest, is_best: bool) -> list[str]:
    score = manifest.get("score")
    return [
        folder.resolve().name,
        *(str(manifest[it]) for it in ("step", "epoch", "backend", "world_size")),
        _size(sum(entry["size"] for entry in manifest["files"].values())),
        f"{score['metric']} {score['value']:.6g}{' (best)' * is_best}" if score else "",
    ]


def _size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def _verify(options: argparse.Namespace) -> int:
    good = bad = 0
    for folder in _checkpoints_at(options.path):
        try:
            files = verify(folder)["files"]
        except (CheckpointError, OSError) as fault:
            if folder.exists():  # a run in progress may have pruned it
                bad += 1
                print(f"FAILED  {fault}")
        else:
            good += 1
            print(f"ok      {folder} ({len(files)} files)")
    print(f"{good} good, {bad} bad")
    return int(bad > 0 or good == 0)


def _export(options: argparse.Namespace) -> None:
    # These need NumPy, which the other commands do without.
    from hookcore._checkpoint.pretrained import weights_file
    from hookcore._checkpoint.weights import choose, weights_in, write_weights

    if file := weights_file(options.path.absolute()):
        return _export_foreign(file, options)
    with warnings.catch_warnings(record=True) as passed_over:
        warnings.simplefilter("always")
        folder = choose(options.path.absolute(), best=options.best)
    for warning in passed_over:
        print(warning.message)
    manifest, out = read_manifest(folder), options.out
    if out.resolve() in {(folder / name).resolve() for name in (MANIFEST, *manifest["files"])}:
        raise ConfigError(f"{out} is a file of the checkpoint. Write somewhere else.")
    writer = writer_of(manifest["backend"])
    weights, left_out, *_ = weights_in(folder, writer, ema=options.ema, best=options.best)
    write_weights(weights, out, writer)
    print(f"Wrote {len(weights)} {'EMA ' * options.ema}tensors of step {manifest['step']} to {out}")
    if left_out:
        print(f"The checkpoint leaves out the {len(left_out)} frozen tensors of its base model.")


def _export_foreign(file: Path, options: argparse.Namespace) -> None:
    from hookcore._checkpoint.pretrained import shards_of
    from hookcore._checkpoint.weights import weights_as_stored, write_weights

    out, writer = options.out, writer_of("torch")
    is_folder = options.path.is_dir() or file.name.endswith(".json")
    own = [file, *shards_of(file), *(file.parent.iterdir() if is_folder else ())]
    if out.resolve() in {it.resolve() for it in own}:
        raise ConfigError(f"{out} is a file of the checkpoint. Write somewhere else.")
    weights = weights_as_stored(file, options.path, writer, ema=options.ema, best=options.best)
    write_weights(weights, out, writer)
    print(f"Wrote {len(weights)} {'EMA ' * options.ema}tensors of {file} to {out}")
