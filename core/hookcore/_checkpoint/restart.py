"""Moving a run out of the way, so that another can start in its folder."""

import itertools
import os
import re
import shutil
from pathlib import Path

from hookcore._checkpoint.remote import Remote
from hookcore._contracts.errors import CheckpointError
from hookcore._io.files import place_aside

# A work_dir may hold the user's own files too, even the script, and those must stay.
_RESULTS = re.compile(r"(swa\.)?safetensors")
_OURS = re.compile(
    r"set-aside|run-config\.json|metrics\.csv"
    r"|(metrics|events|attempts|errors|fingerprints(-rank-\d+)?)\.jsonl"
    r"|watchdog-rank-\d+\.txt|tensorboard|visualdl|wandb"
    r"|tb_logs|tensorboard_output|best\.pth|epoch-\d{5}\.pth"  # of other systems' hooks
)
_CHECKPOINT = re.compile(
    r"(damaged-|superseded-)?step-\d{8,}(\.\d+)?"
    r"|(.+-|epoch_|iter_)\d+\.pth"  # of other systems' hooks, which format 2 has not noted
)
_WRITTEN = ".written"
_SIGNS_OF_OURS = ("detail/step-*.json", "timings-*.json", "step-*/*.pt.trace.json")


def move_aside(work_dir: Path, remote: Remote | None) -> None:
    """Into the first free `previous-N`. The mirror goes first and the checkpoints last, so that
    a kill in between leaves a run that can still be resumed."""
    target = _free_place(work_dir)
    if remote is not None:
        try:
            for name, manifest in remote.survey().items():
                if manifest is not None:
                    remote.set_aside(name, target.name)
        except Exception as error:  # each file system has errors of its own
            raise CheckpointError(
                f"Cannot move the run in the mirror {remote.name} aside ({remote.describe(error)})."
            ) from None
    noted = _noted(work_dir)
    store = work_dir / "checkpoints"
    entries = [it for it in work_dir.iterdir() if it in noted or _is_ours(it)]
    _move([*entries, *sorted(it for it in noted if not it.is_relative_to(store))], work_dir, target)
    if store.is_dir():
        _move_checkpoints(store, noted, target / store.name)


def _move_checkpoints(store: Path, noted: set[Path], target: Path) -> None:
    """`store` stays, since it may hold the user's files, or be a link to a larger disk."""
    own = [it for it in store.iterdir() if it in noted or _CHECKPOINT.fullmatch(it.name)]
    places = {it.resolve() for it in own}
    links = [it for it in store.iterdir() if it.is_symlink() and it.resolve() in places]
    if own and store.stat().st_dev != store.parent.stat().st_dev:  # no rename leaves its disk
        link, target = target, _free_place(store)
        target.mkdir()
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(target.resolve(), target_is_directory=True)
    _move([*links, *sorted(own)], store, target)


def _move(paths: list[Path], source: Path, target: Path) -> None:
    for path in paths:
        if os.path.lexists(path):  # it may have gone with its folder
            moved = target / path.relative_to(source)
            moved.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, moved)


def _free_place(folder: Path) -> Path:
    return next(it for n in itertools.count(1) if not (it := folder / f"previous-{n}").exists())


def set_results_aside(work_dir: Path) -> None:
    """Into `set-aside`: what hooks have written, but for the logs, which see to themselves."""
    noted = _noted(work_dir)
    for entry in list(work_dir.iterdir()):
        if entry in noted or _RESULTS.fullmatch(entry.name) or _is_marked(entry):
            os.rename(entry, place_aside(work_dir, entry.name, None))


def note_written(work_dir: Path, path: Path) -> None:
    """Have a file that the run writes under a name of the user's choice move with the run."""
    parts = path.relative_to(work_dir).parts if path.is_relative_to(work_dir) else ()
    is_draft = any(it.startswith(".") for it in parts[:-1])
    if parts and ".." not in parts and not is_draft and path not in _noted(work_dir):
        with (work_dir / _WRITTEN).open("ab") as file:
            file.write(os.fsencode("\0".join(parts)) + b"/")


def _noted(work_dir: Path) -> set[Path]:
    record = work_dir / _WRITTEN
    names = [_WRITTEN, *os.fsdecode(record.read_bytes()).split("/")] if record.is_file() else []
    listed = (it.split("\0") for it in names)
    return {work_dir.joinpath(*it) for it in listed if {"", ".", ".."}.isdisjoint(it)}


def _is_ours(entry: Path) -> bool:
    if entry.suffix == ".json" and entry.is_file():  # a tracker's record is named after its hook
        with entry.open("rb") as file:
            if file.read(10) == b'{"run id":':
                return True
    return _is_marked(entry) or any(it.fullmatch(entry.name) for it in (_OURS, _RESULTS))


def _is_marked(entry: Path) -> bool:
    signs = ("*-[0-9]*/meta.json",) if entry.name.endswith("_probe") else _SIGNS_OF_OURS
    return entry.is_dir() and any(any(entry.glob(it)) for it in signs)
