"""Moving a run out of the way, so that another can start in its folder."""

import itertools
import os
import re
from pathlib import Path

from hookcore._checkpoint.remote import Remote
from hookcore._contracts.errors import CheckpointError
from hookcore._io.files import place_aside

# A work_dir may hold the user's own files too, even the script, and those must stay.
_RESULTS = re.compile(r"(swa\.)?safetensors|.+_probe")
_OURS = re.compile(
    r"checkpoints|set-aside|run-config\.json|metrics\.csv"
    r"|(metrics|events|attempts|errors|fingerprints(-rank-\d+)?)\.jsonl"
    r"|watchdog-rank-\d+\.txt|tensorboard|visualdl|wandb"
    r"|tb_logs|tensorboard_output|best\.pth|epoch-\d{5}\.pth"  # of other systems' hooks
)
_WRITTEN = ".written"
_SIGNS_OF_OURS = ("detail/step-*.json", "timings-*.json", "step-*/*.pt.trace.json")


def move_aside(work_dir: Path, remote: Remote | None) -> None:
    """Into the first free `previous-N`. The mirror goes first and the checkpoints last, so that
    a kill in between leaves a run that can still be resumed."""
    target = next(it for n in itertools.count(1) if not (it := work_dir / f"previous-{n}").exists())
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
    entries = [it for it in work_dir.iterdir() if it.name in noted or _is_ours(it)]
    for entry in sorted(entries, key=lambda it: it.name == "checkpoints"):
        target.mkdir(exist_ok=True)
        os.rename(entry, target / entry.name)


def set_results_aside(work_dir: Path) -> None:
    """Into `set-aside`: what hooks have written, but for the logs, which see to themselves."""
    noted = _noted(work_dir)
    for entry in list(work_dir.iterdir()):
        if entry.name in noted or _RESULTS.fullmatch(entry.name) or _is_marked(entry):
            os.rename(entry, place_aside(work_dir, entry.name, None))


def note_written(work_dir: Path, path: Path) -> None:
    """Have a file that the run writes under a name of the user's choice move with the run."""
    if path.parent == work_dir and path.name not in _noted(work_dir):
        with (work_dir / _WRITTEN).open("ab") as file:
            file.write(os.fsencode(path.name) + b"/")


def _noted(work_dir: Path) -> set[str]:
    record = work_dir / _WRITTEN
    return {_WRITTEN, *os.fsdecode(record.read_bytes()).split("/")} if record.is_file() else set()


def _is_ours(entry: Path) -> bool:
    if entry.suffix == ".json" and entry.is_file():  # a tracker's record is named after its hook
        with entry.open("rb") as file:
            if file.read(10) == b'{"run id":':
                return True
    return _is_marked(entry) or any(it.fullmatch(entry.name) for it in (_OURS, _RESULTS))


def _is_marked(entry: Path) -> bool:
    return entry.is_dir() and any(any(entry.glob(it)) for it in _SIGNS_OF_OURS)
