"""The one use of the private parts of Hugging Face's `datasets`. A test pins it."""

import sys
from typing import Any

_DEEPEST = 4


def has_shuffle_buffer(data: Any) -> bool:
    """Whether `data` reads a `datasets` stream whose `state_dict` lacks buffered samples."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if not isinstance(kind, type):
        return False
    level, streams = [data], []
    for _ in range(_DEEPEST):
        streams += [it for it in level if isinstance(it, kind)]
        level = [held for it in level for held in _held_by(it)]
    # One whose steps cannot be seen is read again too, which is slower and always right.
    steps = [vars(it).get("_ex_iterable") for it in streams]
    for step in steps:
        if step is None or "Buffer" in type(step).__name__:
            return True
        steps += [it for it in _held_by(step) if type(it).__name__.endswith("ExamplesIterable")]
    return False


def _held_by(holder: Any) -> list[Any]:
    values = list(getattr(holder, "__dict__", {}).values())
    values += [it for some in values if type(some) in (list, tuple) for it in some[:256]]
    return [it for it in values if hasattr(it, "__dict__") and not isinstance(it, type)]
