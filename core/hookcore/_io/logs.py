"""Taking a log back to a step."""

import math
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from hookcore._io.files import place_aside


def cut_log(
    path: Path,
    records: Iterable[tuple[int, float]],
    last_step: float | None,
    resume_step: int | None,
    *,
    header: int = 0,
    aside_as: str | None = None,
) -> int:
    """Cut off what a log has after `last_step`, or with None all, and return its new size.

    What is cut goes to the folder `set-aside`, unless the run is about to write it again.

    Args:
        records: Where each whole record ends and its step, in the file's order. They may begin
            at any record that stays.
        resume_step: `trainer.resume_step`. Records up to it are written again.
        header: So many bytes at the start stay, and begin the part that is set aside too.
        aside_as: The name for that part, if not the log's own.
    """
    size, highest, follows_later, is_worth_keeping = header, -math.inf, False, False
    for end, step in records:
        is_later = last_step is None or step > last_step
        # A record that the run has gone on from stays, even if damage has raised its step.
        if is_later or (follows_later and step <= highest):
            follows_later = True
            is_worth_keeping |= resume_step is None or step > resume_step
        else:
            size, highest, follows_later, is_worth_keeping = end, max(highest, step), False, False
    if is_worth_keeping:
        target = place_aside(path.parent, aside_as or path.name, resume_step)
        with path.open("rb") as log, target.open("xb") as aside:
            aside.write(log.read(header))
            log.seek(size)
            shutil.copyfileobj(log, aside)
    os.truncate(path, size)
    return size
