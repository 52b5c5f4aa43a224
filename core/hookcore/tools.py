"""Helpers for writing a hook: going through batches, writing files safely, and retrying."""

from hookcore._contracts.arguments import signature
from hookcore._contracts.errors import is_pruning
from hookcore._contracts.refusals import missing_framework
from hookcore._data.batches import fields_of, leaves, map_batch
from hookcore._data.parts import parts_of
from hookcore._data.sizes import leading_size
from hookcore._io.files import place_aside, replacing, sync
from hookcore._io.logs import cut_log
from hookcore._io.worker import RetryingWorker

__all__ = [
    "RetryingWorker",
    "cut_log",
    "fields_of",
    "is_pruning",
    "leading_size",
    "leaves",
    "map_batch",
    "missing_framework",
    "parts_of",
    "place_aside",
    "replacing",
    "signature",
    "sync",
]
