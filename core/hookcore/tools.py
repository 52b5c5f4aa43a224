"""Helpers for writing a hook: going through batches and data, and writing files safely."""

from hookcore._contracts.files import place_aside, sync
from hookcore._contracts.refusals import missing_framework
from hookcore._data.batches import fields_of, map_batch
from hookcore._data.parts import parts_of
from hookcore._data.sizes import leading_size

__all__ = [
    "fields_of",
    "leading_size",
    "map_batch",
    "missing_framework",
    "parts_of",
    "place_aside",
    "sync",
]
