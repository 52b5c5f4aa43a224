"""`micro_batch="auto"`. A compiled step that runs out of memory has given its inputs away, and
cannot be tried again. So what it will need is looked up first."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from hookcore import UnsupportedError
from hookcore._data.batches import leaves
from hookcore._data.micro_batches import PartSize
from hookcore.backends.jax._tensors import JaxTensors

_USABLE = 0.9
"""Of the free memory. The rest is for the next batch, and for gaps between allocations."""


class Fitter:
    def __init__(self, size: PartSize, tensors: JaxTensors) -> None:
        self._size, self._tensors = size, tensors
        self._checked: set[Hashable] = set()
        if tensors.free_memory() is None:
            raise UnsupportedError(
                f'micro_batch="auto" must know how much memory is free, and {tensors.device} does '
                "not say that here. Give a number, such as micro_batch=8."
            )

    def fit(self, batches: list[Any], program: Hashable, need: Callable[[], int]) -> None:
        """Halve the parts until `need` fits, once for each program and shapes. All ranks agree."""
        ranks = self._tensors.where.ranks
        shapes = program, *(getattr(it, "shape", None) for it in leaves(batches))
        if not ranks.maximum([(self._size.most, shapes) not in self._checked])[0]:
            return
        self._tensors.synchronize()
        while ranks.maximum([need() > _USABLE * (self._tensors.free_memory() or 0)])[0]:
            could_halve = self._size.halve(batches)
            if not ranks.maximum([could_halve])[0]:
                break  # the step itself will say how much it lacks
        self._checked.add((self._size.most, shapes))


def bytes_for(function: Any, *arguments: Any) -> int:
    """What a call takes on each device, besides its arguments."""
    memory = function.lower(*arguments).compile().memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(memory.temp_size_in_bytes + new_outputs)
