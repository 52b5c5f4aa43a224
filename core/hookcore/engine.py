"""What a backend implements. See "Adding a backend" in docs/architecture.md."""

from hookcore._contracts.options import EngineOptions, UpdateOptions
from hookcore._contracts.protocols import (
    Accumulator,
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
)

__all__ = [
    "Accumulator",
    "Average",
    "Communicator",
    "Engine",
    "EngineOptions",
    "Layout",
    "PendingWrite",
    "Profiler",
    "Random",
    "RepeatedLast",
    "Row",
    "Scheduler",
    "Source",
    "Stateful",
    "Step",
    "Tensors",
    "UpdateOptions",
    "Weights",
    "Writer",
]
