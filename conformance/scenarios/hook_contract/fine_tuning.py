"""Modes, checkpoints without the base model, the hooks' own files, and the best checkpoint."""

from pathlib import Path

from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import (
    On,
    dot_trainer,
    ones,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import CheckpointHook


@scenario
def a_hook_can_add_files_to_a_checkpoint(kit: Kit, folder: Path) -> None:
    write = On(before_checkpoint=lambda it, place: (place / "note").write_text(str(it.step)))
    dot_trainer(kit, write, CheckpointHook(keep=2), work_dir=folder).fit(ones(1), max_epochs=3)
    equal(sorted(it.read_text() for it in folder.glob("checkpoints/*/note")), ["2", "3"])
