"""The list of what a checkpoint holds. A new piece of state is one `add`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from hookcore._contracts.contents import Contents, Members
from hookcore._contracts.errors import CheckpointError, abridge


class Misfit(CheckpointError):
    """Saved state is another run's. The message goes on from the checkpoint's name."""


class Part(NamedTuple):
    save: Callable[[], Any]
    load: Callable[[Any], Any]
    """It may return the ways in which the run will differ from an unbroken one."""
    per_rank: bool = False


class Group(NamedTuple):
    """Parts that users name, and may add or remove between two runs."""

    members: Callable[[], Mapping[str, Part]]
    kind: str
    label: str

    def load(self, states: dict[str, Any]) -> Iterable[str]:
        members = self.members()
        for name, member in members.items():
            if name in states:
                member.load(states[name])
        changes = {
            "was added and starts afresh": members.keys() - states.keys(),
            "was removed, and its state is dropped": states.keys() - members.keys(),
        }
        return [f"{self.kind} {abridge(names)} {it}" for it, names in changes.items() if names]


class Registry:
    def __init__(self) -> None:
        self._parts: dict[str, Part | Group] = {}
        self._checks: dict[str, Callable[[Any], None]] = {}

    def add(self, name: str, part: Part | Group) -> None:
        """Parts are restored in the order in which they were added."""
        self._parts[name] = part

    def check(self, name: str, fits: Callable[[Any], None]) -> None:
        """Have `fits` see a part, and raise `Misfit`, before anything is restored."""
        self._checks[name] = fits

    def collect(self, without: Collection[str] = ()) -> Contents:
        contents = Contents({}, {})
        for name, part in self._parts.items():
            if isinstance(part, Group):
                for half in contents:
                    half[name] = Members(part.label)
                for key, member in part.members().items():
                    contents[member.per_rank][name][key] = member.save()
            elif name not in without:
                contents[part.per_rank][name] = part.save()
        return contents

    def restore(self, saved: Mapping[str, Any], where: object) -> list[str]:
        """Put back the parts that `saved` has, and return all that is not as it was."""
        try:
            for name, fits in self._checks.items():
                if name in saved:
                    fits(saved[name])
            found = [it.load(saved[name]) for name, it in self._parts.items() if name in saved]
        except Misfit as misfit:
            raise CheckpointError(f"{where} {misfit}") from None
        return [difference for some in found for difference in some or ()]
