"""The interfaces through which the one loop drives a framework."""

from hookcore._contracts.protocols.accumulator import Accumulator
from hookcore._contracts.protocols.engine import Engine, Profiler
from hookcore._contracts.protocols.ranks import Communicator, DataRanks
from hookcore._contracts.protocols.source import Layout, Source, Stateful
from hookcore._contracts.protocols.step import (
    Borrowed,
    RepeatedLast,
    Replayable,
    Scheduler,
    Step,
    own_count,
    repeated_in,
)
from hookcore._contracts.protocols.tensors import Random, Row, Tensors
from hookcore._contracts.protocols.weights import Average, Weights
from hookcore._contracts.protocols.writer import PendingWrite, Writer

__all__ = [
    "Accumulator",
    "Average",
    "Borrowed",
    "Communicator",
    "DataRanks",
    "Engine",
    "Layout",
    "PendingWrite",
    "Profiler",
    "Random",
    "RepeatedLast",
    "Replayable",
    "Row",
    "Scheduler",
    "Source",
    "Stateful",
    "Step",
    "Tensors",
    "Weights",
    "Writer",
    "own_count",
    "repeated_in",
]
