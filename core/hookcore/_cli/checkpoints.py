"""`hookcore verify` and `export`. Neither changes a run, or takes its lock."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from hookcore._checkpoint.manifest import MANIFEST, read_manifest, verify
from hookcore._checkpoint.store import step_of, store_at
from hookcore._checkpoint.writers import writer_of
from hookcore._contracts.errors import CheckpointError, ConfigError

_RUN = "a run's work_dir, or one checkpoint"


def add_commands(add: Any) -> None:
    parser = add("verify", "Check every file of a run's checkpoints for corruption.")
    parser.add_argument("path", type=Path, metavar="RUN", help=_RUN)
    parser.set_defaults(run=_verify)

    parser = add("export", "Write a checkpoint's weights as safetensors.")
    parser.add_argument(
        "path",
        type=Path,
        metavar="CHECKPOINT",
        help="a checkpoint of hookcore or of a trainer such as Lightning, a run's work_dir for "
        "its newest checkpoint, or a Hugging Face folder",
    )
    parser.add_argument("out", type=Path, metavar="OUT.safetensors", help="the file to write")
    parser.add_argument("--ema", action="store_true", help="export ModelEmaHook's EMA weights")
    parser.add_argument(
        "--best", action="store_true", help="export the weights that had the run's best score"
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
