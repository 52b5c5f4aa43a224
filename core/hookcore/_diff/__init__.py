"""Where two runs part, from their folders alone."""

from pathlib import Path

from hookcore._contracts.config import changes
from hookcore._contracts.errors import ConfigError, abridge
from hookcore._diff import fingerprints, records
from hookcore._diff.parting import Comparison, Parting
from hookcore._folder.runs import config_of

__all__ = ["Comparison", "compare"]


def compare(one: Path, other: Path, *, reads_weights: bool = True) -> Comparison:
    for folder in (one, other):
        if not folder.is_dir():
            raise ConfigError(f"{folder} is not a folder. Name a trainer's work_dir.")
    found = fingerprints.compare(one, other) or records.compare(one, other, reads_weights)
    if changed := changes(config_of(one), config_of(other)):
        first = Parting(0, "config", abridge(changed, 10))
        return Comparison([first, *(found.partings if found else ())])
    if found is None:
        raise ConfigError(
            f"{one} and {other} have no fingerprint, log row or checkpoint of the same step."
        )
    return found
