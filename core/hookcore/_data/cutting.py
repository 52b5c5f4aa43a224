"""Cutting a batch into parts of fewer samples, and joining what was computed from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Tensors
from hookcore._data.batches import children, is_sparse, rebuild
from hookcore._data.outputs import host_scalar
from hookcore._data.sizes import doubt_in, leading_size


def cut(batch: Any, most: int | None) -> list[Any]:
    """The fewest parts of at most `most` samples, as equal as can be. They share its memory."""
    if most is None or ((size := leading_size(batch)) <= most and not doubt_in(size)):
        return [batch]
    if doubt := doubt_in(size):
        raise _cannot(f"its number of samples is not clear: {doubt.why}")
    step = -(-size // -(-size // most))
    spans = [slice(at, min(at + step, size)) for at in range(0, size, step)]
    parts = [_part(batch, span, size, is_root=True) for span in spans]
    if [leading_size(it) for it in parts] != [it.stop - it.start for it in spans]:
        raise _cannot("it holds an object with a size of its own")
    return parts


def _cannot(why: str) -> ConfigError:
    return ConfigError(
        f"micro_batch cannot cut this batch, since {why}. Give it as a tuple or a dict of arrays "
        "whose first axis is the samples, or use a smaller batch size with accumulate."
    )


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, Mapping)


def _part(node: Any, span: slice, size: int, *, is_root: bool = False) -> Any:
    if is_sparse(node):
        raise _cannot("it holds a sparse tensor")
    if _is_array(node):
        if len(node.shape) and node.shape[0] != size:
            raise _cannot(f"it has {size} samples and an array of {node.shape[0]} rows")
        return node[span] if len(node.shape) else node
    if (inside := children(node)) is None:
        if not isinstance(node, str | bytes) and size > 1 and leading_size(node) == size:
            raise _cannot(f"it holds a {type(node).__name__}")
        return node
    if type(node) in (list, tuple) and len(node) == size and _has_samples(node, is_root):
        return node[span]
    return rebuild(node, [_part(it, span, size) for it in inside])


def _has_samples(items: Sequence[Any], is_root: bool) -> bool:
    """Rather than fields, for a list that is as long as the batch."""
    sized = [it for it in items if children(it) is not None or len(getattr(it, "shape", ()))]
    if not sized or any(leading_size(it) != len(items) for it in sized):
        return True
    if not is_root and len(sized) == len(items):
        raise _cannot(f"a list in it may hold {len(items)} samples, or fields with as many")
    return False


def joined(outputs: Sequence[Mapping[str, Any]], sizes: Sequence[int], tensors: Tensors) -> Any:
    """The whole batch's outputs: scalars are weighted means, and arrays and lists are joined."""
    if len(outputs) == 1:
        return outputs[0]
    weights = [it.get("weight", size) for it, size in zip(outputs, sizes, strict=True)]
    whole = _joined(outputs, weights, tensors)
    return {**whole, "weight": sum(weights)} if "weight" in whole else whole


def _joined(values: Sequence[Any], weights: list[Any], tensors: Tensors) -> Any:
    import numpy as np

    first = values[0]
    if _is_array(first) and len(first.shape):
        if len({tuple(it.shape[1:]) for it in values}) > 1:  # each was padded to its own length
            return [row for it in values for row in it]
        return tensors.concat(values) if tensors.is_tensor(first) else np.concatenate(values)
    if tensors.is_tensor(first) or host_scalar(first) is not None:
        return tensors.weighted_mean(values, weights)
    if isinstance(first, Mapping):  # a part may lack a metric for which it has no sample
        names = dict.fromkeys(chain.from_iterable(values))
        having = {k: [at for at, it in enumerate(values) if k in it] for k in names}
        return {
            k: _joined([values[at][k] for at in own], [weights[at] for at in own], tensors)
            for k, own in having.items()
        }
    if type(first) is list:
        return list(chain.from_iterable(values))
    if children(first) is None:
        return values[-1]
    fields = zip(*(children(it) or () for it in values), strict=True)
    return rebuild(first, [_joined(it, weights, tensors) for it in fields])
