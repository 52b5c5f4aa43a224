"""An epoch as one order of samples, which any number of ranks and any batch size can go on in."""

from collections.abc import Iterator, Sequence
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Communicator, Layout, Source

_SAME_DATA = ("kind", "number of samples", "checksum of some samples", "checksum of some batches")


class Division:
    """Reads a `Source` in its own way, until `global_batch` or a move makes that impossible.

    From then on `cut` says where the run is: in the order that `origin` describes, `done` units
    lie before the batch at `position`. An `origin` of None is the order that no layout changes.
    """

    def __init__(self, source: Source, ranks: Communicator, global_batch: int | None) -> None:
        self._source, self._ranks, self.global_batch = source, ranks, global_batch
        self.cut: dict[str, Any] | None = None

    def window(self, accumulate: int, data: Any) -> int:
        """The batches of one update."""
        if self.global_batch is None:
            return accumulate
        size, ranks = self._source.batch_size(), self._ranks.world_size
        if len(set(self._ranks.all_gather(size))) > 1 or size is None:
            raise ConfigError(
                f"global_batch needs one batch size on all ranks, and {type(data).__name__} does "
                "not tell its own. Give it the attribute batch_size, or use accumulate."
            )
        if self.global_batch % (size * ranks):
            raise ConfigError(
                f"global_batch={self.global_batch} is no multiple of the batch size, {size}, times "
                f"the world size, {ranks}. Choose a batch size that makes it one."
            )
        return self.global_batch // (size * ranks)

    def _own_layout(self) -> Layout | None:
        """If the order must not depend on it."""
        layout = self._source.layout() if self.global_batch else None
        return layout if layout and layout.splits else None

    def length(self) -> int | None:
        layout = self._own_layout()
        return self._source.length() if layout is None else self._batches(layout.total, layout)

    def _usable(self, count: int, layout: Layout) -> int:
        return count - count % (self.global_batch or layout.width) if layout.drop_last else count

    def _batches(self, count: int, layout: Layout) -> int:
        return -(-self._usable(count, layout) // layout.width)

    def open(self, epoch: int) -> Iterator[Any]:
        if self._own_layout() is None:
            self.cut = None
            return self._source.open(epoch)
        self.cut = {"origin": None, "done": 0, "position": 0}
        return self.reopen(epoch, 0, None)

    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        layout, cut = self._source.layout(), self.cut
        if cut is None or layout is None:
            return self._source.reopen(epoch, position, state)
        rest = self._source.order(epoch, cut["origin"], state)[cut["done"] :]
        rest = rest[: self._usable(len(rest), layout)]
        return self._source.read(
            epoch, position, rest[(position - cut["position"]) * layout.width :], state
        )

    # Going on with another layout

    def state(self) -> dict[str, Any]:
        layout = self._source.layout()
        return {"cut": self.cut, "layout": layout and [layout.size, layout.ranks]}

    def saved_layout(self, saved: dict[str, Any], world_size: int) -> list[int] | None:
        layout, size = self._source.layout(), saved["signature"].get("batch size")
        in_format_1 = layout and [size if layout.splits and size else 1, world_size]
        return saved.get("layout", in_format_1)

    def can_move(self, saved: dict[str, Any], signature: dict[str, Any], world_size: int) -> bool:
        """Whether the layout or the order differs from `saved`'s, and its epoch can be finished."""
        layout, before = self._source.layout(), self.saved_layout(saved, world_size)
        if layout is None or before is None:
            return False
        has_its_order = saved.get("cut") or self._source.has_the_order_of(saved["source"])
        if before == [layout.size, layout.ranks] and has_its_order:
            return False
        theirs = saved["signature"]
        is_same = all(theirs.get(it, signature.get(it)) == signature.get(it) for it in _SAME_DATA)
        return is_same and self._source.can_repeat(saved["source"], theirs)

    def move(self, saved: dict[str, Any], world_size: int) -> int:
        """Set `cut` after what the run of `saved` had used, and return the position there."""
        layout, before = self._source.layout(), self.saved_layout(saved, world_size)
        assert layout is not None and before is not None
        position = saved["position"] + saved.get("skip", 0)
        if cut := saved.get("cut"):
            origin, done = (
                cut["origin"],
                cut["done"] + (position - cut["position"]) * before[0] * before[1],
            )
        else:
            origin, done = self._source.origin({**saved, "position": position, "layout": before})
        rest: Sequence[Any] = self._source.order(saved["epoch"], origin, saved["source"])[done:]
        position = max(0, (self.length() or 0) - self._batches(len(rest), layout))
        self.cut = {"origin": origin, "done": done, "position": position}
        return position
