"""What hosts' loaders and batches have in common."""

from typing import Any

from hookcore._data.batches import map_batch


def length_of(loader: Any) -> int | None:
    """The number of batches in the data, or None for a stream."""
    try:
        return len(loader)
    except (TypeError, ValueError, RuntimeError):  # Paddle raises the last two
        return None


def without_padding(outputs: Any, size: int, real: int) -> Any:
    """Cut off the samples that a distributed sampler has repeated to fill a batch of `size`."""
    if real >= size:
        return outputs
    return map_batch(
        lambda it: it[:real] if tuple(getattr(it, "shape", ()))[:1] == (size,) else it, outputs
    )
