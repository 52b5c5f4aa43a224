"""Data that can say where it is, and go back there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Layout(NamedTuple):
    """How a `Source` divides one order of units among the ranks."""

    total: int
    """The units of an epoch: samples if it `splits`, and otherwise whole batches."""
    size: int
    """The units of one rank's batch."""
    ranks: int
    splits: bool = True
    drop_last: bool = False

    @property
    def width(self) -> int:
        return self.size * self.ranks


class Source(ABC):
    """The batches of one loader, and the way back to a position among them."""

    kind: str
    """Stored in checkpoints, to know whose state it is. Without one, the class's name stands in."""

    exact = False
    """Whether `length` can be trusted."""

    may_draw = True
    """Whether a read runs the user's code, which may draw from a global generator."""

    communicates = False
    """Whether reading involves the other ranks, which must then read alike."""

    repeats_last_batch = False
    """Whether every rank was given the whole of the last batch, as it was too small to divide."""

    random_after_first: dict[str, Any] | None = None
    """If `reopen` has read the epoch's batches again: the global RNG state after the first."""

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__.lstrip("_"))

    @abstractmethod
    def length(self) -> int | None: ...

    @abstractmethod
    def open(self, epoch: int) -> Iterator[Any]: ...

    @abstractmethod
    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        """Go on after `position` batches. The global random state is as `open` found it."""

    def state(self) -> Any:
        return None

    def state_between_passes(self) -> Any:
        """What carries over from one whole pass to the next, for evaluation data."""
        return self.state()

    def load(self, state: Any) -> None:
        """Restore a `state` taken between two epochs."""
        return None

    def signature(self) -> dict[str, Any]:
        """Facts that must stay the same for a resume to be exact."""
        return {}

    def checksums(self) -> dict[str, str]:
        """Of each array or list of samples that the data holds, for the run's identity."""
        return {}

    def batch_size(self) -> int | None:
        """The samples in a full batch of one rank."""
        return self.signature().get("batch size")

    # For a source whose epochs can be divided anew

    def layout(self) -> Layout | None:
        return None

    def has_the_order_of(self, state: Any) -> bool:
        """Whether `reopen` goes on in the order of the source that saved `state`."""
        return True

    def can_repeat(self, state: Any, signature: dict[str, Any]) -> bool:
        """Whether `origin` can describe the epoch of the source that saved these."""
        return True

    def origin(self, saved: dict[str, Any]) -> tuple[Any, int]:
        """Plain data for `order`, and how many of its units the run of a saved `Feed` had used."""
        size, ranks = saved["layout"]
        return None, saved["position"] * size * ranks

    def order(self, epoch: int, origin: Any, state: Any) -> Sequence[Any]:
        """An epoch's units. Without `origin` they depend on no layout; `state` is as in `reopen`,
        or None when the epoch begins."""
        raise NotImplementedError

    def read(self, epoch: int, position: int, units: Sequence[Any], state: Any) -> Iterator[Any]:
        """This rank's batches of `units`, of which the first is at `position`."""
        raise NotImplementedError

    def close(self) -> None:
        return None
