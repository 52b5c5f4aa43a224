"""The list of what a checkpoint holds. A new piece of state is one `add`."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from hookcore._contracts.contents import Contents, Members
from hookcore._contracts.errors import CheckpointError, abridge
from hookcore._contracts.protocols import Tensors

_NOT_YET = (AttributeError, LookupError, TypeError, ValueError, ArithmeticError)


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

    def collect(
        self, without: Collection[str] = (), hooks: Collection[str] | None = None
    ) -> Contents:
        """All parts but those `without`; of the groups' members, only `hooks` if it is given."""
        contents = Contents({}, {})
        for name, part in self._parts.items():
            if isinstance(part, Group):
                for half in contents:
                    half[name] = Members(part.label)
                for key, member in part.members().items():
                    if hooks is None or key in hooks:
                        contents[member.per_rank][name][key] = member.save()
            elif name not in without:
                contents[part.per_rank][name] = part.save()
        return contents

    def attempt(self, names: Collection[str]) -> dict[str, Any]:
        """These parts by their labels, without any that has no state before the first update."""
        parts: dict[str, Part] = {}
        for name in names:
            if isinstance(part := self._parts[name], Group):
                parts |= {part.label.format(key): it for key, it in part.members().items()}
            else:
                parts[name] = part
        states = {}
        for label, member in parts.items():
            with suppress(*_NOT_YET):
                states[label] = member.save()
        return states

    def present(self, names: Collection[str], groups: Collection[str]) -> dict[str, Any]:
        """These parts, and of the groups each member that has a state already."""
        states = {
            name: it.save()
            for name, it in self._parts.items()
            if name in names and isinstance(it, Part)
        }
        for name in groups:
            group, states[name] = self._parts[name], {}
            for key, member in group.members().items() if isinstance(group, Group) else ():
                with suppress(*_NOT_YET):
                    states[name][key] = member.save()
        return states

    def restore(self, saved: Mapping[str, Any], where: object, *, checks: bool = True) -> list[str]:
        """Put back the parts that `saved` has, and return all that is not as it was."""
        if checks:
            self.verify(saved, where)
        with _naming(where):
            found = [it.load(saved[name]) for name, it in self._parts.items() if name in saved]
        return [difference for some in found for difference in some or ()]

    def verify(self, saved: Mapping[str, Any], where: object) -> None:
        """Raise if a part of `saved` does not fit. Nothing changes."""
        with _naming(where):
            for name, fits in self._checks.items():
                if name in saved:
                    fits(saved[name])


@contextmanager
def _naming(where: object) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        raise CheckpointError(f"{where} {misfit}") from None


_SMALL = 4096


def fixed(state: Any, tensors: Tensors, *, whole: bool = False) -> Any:
    """A copy that later changes do not reach. Unless `whole`, large arrays are shared: those are
    weights, which hooks replace rather than change."""
    if isinstance(state, Contents):
        return Contents(*(fixed(it, tensors, whole=whole) for it in state))
    if isinstance(state, dict):
        same_kind = copy.copy(state)
        for key, item in state.items():
            same_kind[key] = fixed(item, tensors, whole=whole)
        return same_kind
    if type(state) in (list, tuple):
        is_flat = set(map(type, state)) <= {int, float, str}
        return type(state)(state if is_flat else (fixed(it, tensors, whole=whole) for it in state))
    if not whole and hasattr(state, "shape") and math.prod(state.shape) > _SMALL:
        return state
    return tensors.clone(state) if tensors.is_tensor(state) else copy.copy(state)
