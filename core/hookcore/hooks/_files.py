"""Names and files that are safe whatever a user's text holds."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from hookcore.tools import replacing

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


def write_json(path: Path, value: Any) -> None:
    """Replace `path` at once, so that a reader never finds half of it."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="ascii")
