"""What a backend implements, and the parts that backends share.

Only the authors of backends need this package. See docs/architecture.md.
"""

from hookcore._contracts.console import filter_framework_handlers
from hookcore._contracts.digests import DIGEST_PRIME, host_digest
from hookcore._contracts.files import place_aside, sync
from hookcore._contracts.options import EngineOptions, UpdateOptions
from hookcore._contracts.patterns import matching
from hookcore._contracts.protocols import (
    Average,
    Communicator,
    Engine,
    Layout,
    PendingWrite,
    Profiler,
    Random,
    RepeatedLast,
    Row,
    Scheduler,
    Source,
    Stateful,
    Step,
    Tensors,
    Weights,
    Writer,
    own_count,
)
from hookcore._contracts.refusals import (
    check_same_tensors,
    missing_framework,
    plateau_scheduler,
    wrong_framework,
)
from hookcore._data.batches import children, fields_of, fingerprint, leaves, map_batch, rebuild
from hookcore._data.feed import Feed
from hookcore._data.objects import attributes_of, reachable
from hookcore._data.parts import parts_of
from hookcore._data.random_state import RandomState
from hookcore._data.sizes import leading_size
from hookcore._data.sources import StreamSource
from hookcore.engine._arguments import Values, declared_arguments
from hookcore.engine._attributes import Attributes
from hookcore.engine._bytes import ByteCommunicator
from hookcore.engine._eager import EagerEngine, EagerTensors, EagerWeights
from hookcore.engine._eager_average import EagerAverage
from hookcore.engine._eager_step import EagerStep
from hookcore.engine._files import NothingToWrite, ReusesBuffers, write_safetensors
from hookcore.engine._given_text import with_given_text, without_given_text
from hookcore.engine._indexed import IndexedSource
from hookcore.engine._outputs import host_scalar, make_row, named_outputs, names_with
from hookcore.engine._replicas import Replicas
from hookcore.engine._schedulers import EagerScheduler, Schedulers, SchedulerState
from hookcore.engine._sockets import SocketCommunicator
from hookcore.engine._workers import SeededBatches

__all__ = [
    "DIGEST_PRIME",
    "Attributes",
    "Average",
    "ByteCommunicator",
    "Communicator",
    "EagerAverage",
    "EagerEngine",
    "EagerScheduler",
    "EagerStep",
    "EagerTensors",
    "EagerWeights",
    "Engine",
    "EngineOptions",
    "Feed",
    "IndexedSource",
    "Layout",
    "NothingToWrite",
    "PendingWrite",
    "Profiler",
    "Random",
    "RandomState",
    "RepeatedLast",
    "Replicas",
    "ReusesBuffers",
    "Row",
    "Scheduler",
    "SchedulerState",
    "Schedulers",
    "SeededBatches",
    "SocketCommunicator",
    "Source",
    "Stateful",
    "Step",
    "StreamSource",
    "Tensors",
    "UpdateOptions",
    "Values",
    "Weights",
    "Writer",
    "attributes_of",
    "check_same_tensors",
    "children",
    "declared_arguments",
    "fields_of",
    "filter_framework_handlers",
    "fingerprint",
    "host_digest",
    "host_scalar",
    "leading_size",
    "leaves",
    "make_row",
    "map_batch",
    "matching",
    "missing_framework",
    "named_outputs",
    "names_with",
    "own_count",
    "parts_of",
    "place_aside",
    "plateau_scheduler",
    "reachable",
    "rebuild",
    "sync",
    "with_given_text",
    "without_given_text",
    "write_safetensors",
    "wrong_framework",
]
