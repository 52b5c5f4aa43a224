"""`BackwardHook(micro_batch=...)`: how large a part is, and a window of batches as its parts."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hookcore._contracts.protocols import Borrowed, Tensors, own_count, repeated_in
from hookcore._data.cutting import cut, joined
from hookcore._data.sizes import leading_size

T = TypeVar("T")

_log = logging.getLogger("hookcore")


class PartSize:
    def __init__(self, option: int | str | None, work: str) -> None:
        self.is_auto, self._work = option == "auto", work
        self.most = option if isinstance(option, int) else None
        """None for whole batches."""

    def halve(self, batches: Sequence[Any]) -> bool:
        """False if the parts are single samples already."""
        largest = max(int(leading_size(part)) for it in batches for part in cut(it, self.most))
        if largest <= 1:
            return False
        self.most = -(-largest // 2)
        _log.warning(
            "Memory is too small for %d samples at once, so %s continues with micro_batch=%d.",
            *(largest, self._work, self.most),
        )
        return True

    def attempt(
        self,
        work: Callable[[], T],
        batches: Sequence[Any],
        tensors: Tensors,
        undo: Callable[[], None],
    ) -> T:
        """Call `work`, and with smaller parts again for as long as memory runs out."""
        while True:
            try:
                return work()
            except Exception as error:
                if not (tensors.is_out_of_memory(error) and self.halve(batches)):
                    raise
            undo()  # outside the block, whose traceback holds the failed pass's tensors


class Parts(Borrowed):
    """A window in which each batch has given way to its parts."""

    def __init__(self, batches: list[Any], most: int | None) -> None:
        starts = [0]
        for batch in batches:
            self += cut(batch, most)
            starts.append(len(self))
        self.sizes = [int(leading_size(it)) for it in self]
        self.spans = list(map(range, starts, starts[1:]))
        """Where each batch's parts are."""
        self.own = starts[own_count(batches)]
        self.repeated = self.spans[-1] if repeated_in(batches) else range(0)

    def pad(self, count: int) -> None:
        """With parts of no weight, for ranks whose passes must be equal in number."""
        self += [self[-1]] * (count - len(self))

    def joined(self, outputs: Mapping[int, Any], tensors: Tensors) -> dict[int, Any]:
        """By its place, each batch's outputs whose parts are all among `outputs`."""
        return {
            at: joined([outputs[it] for it in span], self.sizes[span.start : span.stop], tensors)
            for at, span in enumerate(self.spans)
            if all(it in outputs for it in span)
        }
