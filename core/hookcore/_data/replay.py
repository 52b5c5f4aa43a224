"""Whether a stream that has been read again up to a position goes on as it would have.

It may draw from a global generator from which training has drawn too, between its batches. That
does no harm to augmentation, whose past is gone. A shuffle buffer, though, now holds other samples.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from hookcore._contracts.protocols import Tensors
from hookcore._data.batches import fingerprint
from hookcore._data.random_state import RandomState

_BATCHES_COMPARED = 2

State = dict[str, Any]


def shared_generators(
    after_first: State, after_all: State, wanted: State, tensors: Tensors
) -> list[str]:
    """Those from which the replay has drawn, and which it has not brought to where they were."""
    return [
        name
        for name, state in after_all.items()
        if all(
            fingerprint(state, tensors) != fingerprint(it[name], tensors)
            for it in (after_first, wanted)
        )
    ]


def next_batches(
    batches: Iterator[Any], wanted: State, random: RandomState, tensors: Tensors
) -> list[int | None]:
    """What tells two replays apart: the batches that follow, given the same RNG state."""
    random.set(wanted)
    return [fingerprint(it, tensors) for it in islice(batches, _BATCHES_COMPARED)]
