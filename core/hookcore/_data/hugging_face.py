"""The one use of the private parts of Hugging Face's `datasets`. A test pins it."""

import sys
from typing import Any

from hookcore._data.objects import reachable


def has_shuffle_buffer(data: Any) -> bool:
    """Whether `data` reads a `datasets` stream whose `state_dict` lacks buffered samples."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if not isinstance(kind, type):
        return False
    streams = reachable([[data]], lambda it: issubclass(type(it), kind))
    steps = [vars(it).get("_ex_iterable") for _, it in streams]
    # One whose steps cannot be seen is read again too, which is slower and always right.
    return any(it is None for it in steps) or bool(reachable([steps], _is_buffer))


def _is_buffer(step: Any) -> bool:
    return type(step).__module__.startswith("datasets.") and "Buffer" in type(step).__name__
