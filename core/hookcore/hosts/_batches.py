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
    if type(outputs) is dict:
        return {name: without_padding(it, size, real) for name, it in outputs.items()}

    def has_samples(value: Any) -> bool:
        return tuple(getattr(value, "shape", ()))[:1] == (size,)

    is_listed = type(outputs) in (list, tuple) and len(outputs) == size
    if is_listed and not all(map(has_samples, outputs)):  # an item for each sample, as texts are
        return outputs[:real]
    return map_batch(lambda it: it[:real] if has_samples(it) else it, outputs)
