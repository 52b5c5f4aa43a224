"""`hookcore verify` and `export`. Neither changes a run, or takes its lock."""

import argparse
import warnings
from pathlib import Path
from typing import Any

from hookcore._checkpoint.manifest import MANIFEST, read_manifest, verify
from hookcore._checkpoint.store import step_of, store_at
from hookcore._checkpoint.writers import writer_of
from hookcore._contracts.errors import CheckpointError, ConfigError
from hookcore._folder.attempts import ATTEMPTS
from hookcore._folder.runs import Run

_RUN = "a run's work_dir, or one checkpoint"
_PICKLES = (".bin", ".ckpt", ".pdparams", ".pkl", ".pt", ".pth")
_OF_HOSTS = {
    "Lightning's files": ("*.ckpt", "checkpoints/*.ckpt", "lightning_logs/*/checkpoints/*.ckpt"),
    "transformers' folders": ("checkpoint-[0-9]*",),
}
WHERE_HOSTS_SAVE = (
    "Inside a trainer such as Lightning, checkpoints go to that trainer's folder, and "
    "`hookcore export` reads them there."
)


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


def advice_for(path: Path) -> str:
    """What to give instead of a path that holds no checkpoint of hookcore's, or nothing."""
    foreign = " It is in another format; `hookcore export` reads its weights."
    if not path.is_dir():
        return foreign if path.is_file() and path.suffix in (*_PICKLES, ".safetensors") else ""
    if any((path / it).is_file() for it in ("model.safetensors", "adapter_model.safetensors")):
        return foreign
    for kind, patterns in _OF_HOSTS.items():
        if found := [it for pattern in patterns for it in path.glob(pattern)]:
            newest = max(found, key=lambda it: it.lstat().st_mtime)
            return f" `hookcore export` reads one of {kind}, such as {newest}."
    if steps := _saved_steps(path):
        return f" Its run has saved one at step {max(steps)}. {WHERE_HOSTS_SAVE}"
    if runs := sorted(it.parent for it in path.glob(f"*/{ATTEMPTS}")):
        return f" Did you mean a run inside it, such as {runs[0]}?"
    return ""


def _saved_steps(folder: Path) -> list[int]:
    run = Run(folder.name, folder)
    run.log.skip_to_the_last_block()
    run.refresh()
    return [it.step for it in run.events_of("checkpoint")]


def _holds_a_checkpoint(path: Path) -> bool:
    is_marked = (path / MANIFEST).exists() or step_of(path.resolve().name) is not None
    return is_marked or bool(store_at(path).steps())


def _checkpoints_at(path: Path) -> list[Path]:
    if not path.exists():
        raise CheckpointError(f"{path} does not exist.")
    if not _holds_a_checkpoint(path):
        raise CheckpointError(f"There is no checkpoint in {path}.{advice_for(path)}")
    store = store_at(path)
    return [store.path(step) for step in store.steps()] or [path]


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

    if options.out.suffix in _PICKLES:
        raise ConfigError(
            f"This command writes safetensors, but {options.out} is named like a pickle. "
            f"Name it {options.out.with_suffix('.safetensors')}."
        )
    if file := weights_file(options.path.absolute()):
        return _export_foreign(file, options)
    if not _holds_a_checkpoint(options.path) and (advice := advice_for(options.path)):
        raise CheckpointError(f"There is no checkpoint in {options.path}.{advice}")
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
