"""A run's state as the checkpoint code is given it: named parts, and nothing of their meaning."""

from typing import Any, NamedTuple

WEIGHTS = "weights"
"""The shared part that gets a file of its own, which the framework alone can read."""
OWN_WEIGHTS = "own weights"
"""With `local_sgd`, each rank's."""
LEFT_OUT = "left out"
"""A checksum for each frozen parameter that is not among the weights."""
EVALUATION_WEIGHTS = "evaluation weights"
"""What `load_weights` takes in place of those on which a schedule-free optimizer trains."""
UNNAMED = "unnamed"
"""The id of each run that began in format 1 or 2, which had none."""


class Members(dict[str, Any]):
    """A part that holds the states of several owners. `label` names one of them in errors."""

    def __init__(self, label: str) -> None:
        self.label = label


class Contents(NamedTuple):
    shared: dict[str, Any]
    """The parts that all ranks have alike."""
    own: dict[str, Any]

    def merged(self) -> dict[str, Any]:
        both = {it: {**self.shared[it], **self.own[it]} for it in self.own if it in self.shared}
        return self.shared | self.own | both

    def overlaid(self, other: "Contents") -> "Contents":
        """These, with each part and member that `other` has taken from there."""
        for own, theirs in zip(self, other, strict=True):
            for name, part in theirs.items():
                own[name].update(part) if isinstance(part, Members) else own.update({name: part})
        return self
