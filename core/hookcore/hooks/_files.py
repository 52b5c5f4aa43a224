"""Names and files that are safe whatever a user's text holds."""

import filecmp
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer
from hookcore.tools import place_aside, replacing

_PLAIN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9_][a-z0-9_-]{0,63}")


def safe_name(text: str) -> str:
    """A short file name that no other text has, even where letter case is ignored."""
    if _PLAIN.fullmatch(text):
        return text
    readable = re.sub(r"[^a-z0-9]+", "_", text.lower())[:48].strip("_")
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return f"{readable or '_'}~{digest}"  # no plain name has a tilde


def by_step(folder: Path, prefix: str, suffix: str = "") -> dict[int, Path]:
    """What `folder` holds under the names `{prefix}-{step}{suffix}`."""
    pattern = re.compile(rf"{re.escape(prefix)}-(\d+){re.escape(suffix)}")
    return {int(it[1]): path for path in folder.iterdir() if (it := pattern.fullmatch(path.name))}


def export(trainer: BaseTrainer, path: Path, weights: dict[str, Any] | None = None) -> None:
    """Write weights in `work_dir`, on all ranks. Other ones of that name are set aside."""
    new = path.with_name(".new") / path.name
    trainer.save_weights(new, weights)
    if trainer.is_main and trainer.work_dir:
        if path.exists() and not filecmp.cmp(path, new, shallow=False):
            path.rename(place_aside(trainer.work_dir, path.name, trainer.resume_step))
        new.replace(path)
        shutil.rmtree(new.parent)
    trainer.barrier()  # any rank may read it now


def write_json(path: Path, value: Any) -> None:
    """Replace `path` at once, so that a reader never finds half of it."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="ascii")
