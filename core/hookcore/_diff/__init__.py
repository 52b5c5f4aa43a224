"""Where two runs part, from their folders alone."""

from pathlib import Path
from typing import Any

from hookcore._checkpoint.store import store_at
from hookcore._contracts.config import RUN_CONFIG, changes, stored_config
from hookcore._contracts.errors import ConfigError, abridge
from hookcore._diff import fingerprints, records
from hookcore._diff.parting import Comparison, Parting

__all__ = ["Comparison", "compare"]


def compare(one: Path, other: Path, *, reads_weights: bool = True) -> Comparison:
    for folder in (one, other):
        if not folder.is_dir():
            raise ConfigError(f"{folder} is not a folder. Name a trainer's work_dir.")
    found = fingerprints.compare(one, other) or records.compare(one, other, reads_weights)
    if changed := changes(_config(one), _config(other)):
        first = Parting(0, "config", abridge(changed, 10))
        return Comparison([first, *(found.partings if found else ())])
    if found is None:
        raise ConfigError(
            f"{one} and {other} have no fingerprint, log row or checkpoint of the same step."
        )
    return found


def _config(folder: Path) -> dict[str, Any]:
    if (config := stored_config(folder / RUN_CONFIG)) is not None:
        return config
    return next(reversed(store_at(folder).manifests().values()), {}).get("config") or {}
