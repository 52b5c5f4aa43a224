"""How many samples a batch has."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from hookcore._data.batches import fields_of

_MOST_CHANNELS = 4
_DEEPEST = 8


class UnsureSize(int):
    """The likeliest size of a batch that could have another. `why` describes the doubt."""

    why: str


def leading_size(batch: Any) -> int:
    """The number of samples: the size on which all parts of the batch agree, or else 1."""
    try:  # the usual cases, in the fewest steps
        if type(batch) is tuple or type(batch) is list:
            size: int = batch[0].shape[0]
            for item in batch:
                if item.shape[0] != size:
                    break
            else:
                if size > _MOST_CHANNELS or not _may_be_images(batch):
                    return int(size)
                return _unsure(size, f"it may be {size} samples, or a list of {len(batch)} images")
        elif not isinstance(batch, tuple):
            return int(batch.shape[0])
    except (AttributeError, IndexError, TypeError, KeyError):
        pass
    sizes = _sizes(batch, 0)
    if sizes is None:
        return 1
    if len(sizes) > 1:
        return _unsure(sizes[0], f"its parts allow the sizes {sizes[0]} and {sizes[1]}")
    if _is_list_of_arrays(batch) and type(sizes[0]) is int:  # or they are fields, time first
        return _unsure(sizes[0], f"it may be {sizes[0]} samples of differing lengths")
    return sizes[0]


def _sizes(part: Any, depth: int) -> list[int] | None:
    """What the batch's size could be, going by `part`, the likeliest first."""
    if (stated := _stated_size(part)) is not None:
        return [stated]
    if hasattr(part, "shape") and hasattr(part, "dtype"):
        return [int(part.shape[0])] if len(part.shape) else None
    if depth == _DEEPEST or isinstance(part, str | bytes):
        return None
    if isinstance(part, list | tuple) and not hasattr(part, "_fields"):
        return _sizes_of_sequence(part, depth)
    if isinstance(part, tuple | Mapping):
        return _common(part.values() if isinstance(part, Mapping) else part, depth)
    if (fields := fields_of(part)) is not None:
        return _common(fields.values(), depth)
    if depth == 0 and (sizes := _common(getattr(part, "__dict__", {}).values(), depth)):
        return sizes
    if depth == 0 and hasattr(part, "__len__"):
        return [_unsure(len(part), f"hookcore does not know a {type(part).__name__}")]
    return None


def _sizes_of_sequence(items: Any, depth: int) -> list[int] | None:
    """A list may hold the batch's fields, or one item for each sample."""
    as_fields = _common(items, depth)
    is_alike = len({(type(it), _rank_and_type(it)) for it in items}) == 1
    if not is_alike or (depth == 0 and type(items) is tuple and as_fields):
        return as_fields
    if depth == 0 and len(items) == 1 and as_fields and _agree(as_fields):
        return as_fields  # as a loader gives for a dataset with one field
    if as_fields is None or not _agree(as_fields):
        return [len(items)]
    is_ragged = len({tuple(getattr(it, "shape", ())) for it in items}) > 1
    both = [len(items), *as_fields] if is_ragged or len(items) == 1 else [*as_fields, len(items)]
    return list(dict.fromkeys(both))


def _common(parts: Iterable[Any], depth: int) -> list[int] | None:
    opinions = [sizes for part in parts if (sizes := _sizes(part, depth + 1))]
    if not opinions:
        return None
    if shared := [size for size in opinions[0] if all(size in it for it in opinions)]:
        return shared if all(map(_agree, opinions)) else [_unsure(shared[0], "its parts disagree")]
    firsts = [it[0] for it in opinions]
    likeliest = max(firsts, key=firsts.count)
    return [_unsure(likeliest, f"its parts have the sizes {list(dict.fromkeys(firsts))}")]


def _stated_size(part: Any) -> int | None:
    """What packed sequences, batches of graphs and the like say of themselves."""
    if isinstance(part, tuple) and hasattr(part, "batch_sizes"):
        return int(part.batch_sizes[0])
    if isinstance(part, tuple) and hasattr(part, "n_node"):
        return len(part.n_node)
    for name in ("num_graphs", "batch_size"):
        size = getattr(part, name, None)
        if isinstance(size, tuple) and size:
            size = size[0]
        if type(size) is int:
            return size
    return None


def _rank_and_type(item: Any) -> tuple[int, str]:
    return len(getattr(item, "shape", ())), str(getattr(item, "dtype", ""))


def _is_list_of_arrays(batch: Any) -> bool:
    return type(batch) is list and all(len(getattr(it, "shape", ())) for it in batch)


def _may_be_images(batch: Any) -> bool:
    kinds, shapes = set(map(_rank_and_type, batch)), {tuple(it.shape) for it in batch}
    return type(batch) is list and len(kinds) == 1 and len(batch[0].shape) == 3 and len(shapes) > 1


def _agree(sizes: list[int]) -> bool:
    return type(sizes[0]) is not UnsureSize


def _unsure(size: int, why: str) -> UnsureSize:
    unsure = UnsureSize(size)
    unsure.why = why
    return unsure
