"""All that a backend supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from hookcore._contracts.errors import UnsupportedError
from hookcore._contracts.protocols.accumulator import Accumulator
from hookcore._contracts.protocols.ranks import Communicator, DataRanks
from hookcore._contracts.protocols.source import Source, Stateful
from hookcore._contracts.protocols.step import Step
from hookcore._contracts.protocols.tensors import Random, Row, Tensors
from hookcore._contracts.protocols.weights import Weights
from hookcore._contracts.protocols.writer import Writer

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import NDArray


class Profiler(Protocol):
    """The framework's own profiler."""

    def start(self) -> None: ...
    def step(self) -> None: ...
    def stop(self) -> None: ...


class Keys(Protocol):
    """Random state that is held in tensors."""

    def take(self) -> Any:
        """As it is now, without waiting for an accelerator."""

    def read(self, taken: Sequence[Any]) -> list[int]:
        """A digest of each."""


class Engine(ABC):
    """Everything that a backend supplies."""

    name: str
    tensors: Tensors
    weights: Weights
    random: Random
    ranks: Communicator
    writer: Writer
    shares_weights = False
    """Whether the weights are one array over all processes, and not a copy in each."""
    traces = False
    """Whether the Python code of the model and the loss runs only while they are compiled."""

    shared_samples: DataRanks | None = None
    """Set if several processes work on the same samples, as in tensor parallelism."""

    @property
    def data_ranks(self) -> Communicator:
        """What data, seeds and means follow. Files and requests follow `ranks`."""
        return self.shared_samples or self.ranks

    @abstractmethod
    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[Any, ...] | None) -> Step:
        """`optimizer` may be a list of optimizers, which share one backward pass."""

    @abstractmethod
    def evaluator(self, fn: Any) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        """Return a function from a batch and its index to `fn`'s outputs and metrics."""

    @abstractmethod
    def predictor(self, fn: Any) -> Callable[[Any, int], Any]: ...

    @abstractmethod
    def profiler(self, folder: Path) -> Profiler: ...

    def statistician(self, fn: Any) -> Callable[[Iterator[Any]], dict[str, NDArray[Any]]]:
        """Return a function that runs `fn` on batches as in training, without gradients. It gives
        each running statistic's plain mean over them, and other buffers that they have changed."""
        raise UnsupportedError(
            "Running statistics cannot be recomputed here, for no forward pass of training can be "
            "made without its update. SwaHook(max_batches=0) keeps those that training has left."
        )

    def flop_counter(self, fn: Any, step: Step) -> Callable[[Any], float]:
        """Return a function from a batch to the FLOPs of training on it, which changes nothing.

        A product of matrices counts 2 for each multiplication: once for the forward pass, and
        once more for each factor that needs a gradient.
        """
        raise UnsupportedError(f"The {self.name} backend cannot see a model's FLOPs.")

    def device_names(self) -> list[str]:
        """The kind of each device that this process computes on, as its maker names it."""
        return [str(self.tensors.device)]

    def keys(self, steps: Collection[Step]) -> Keys | None:
        """None if the framework draws from a global generator instead."""
        return None

    def check_layout(self, *, divides_data: bool, training: bool) -> None:
        """Before data is read on several ranks: raise if they work together in an unknown way."""
        return None

    def set_values(self, values: Mapping[str, float]) -> None:
        """All that functions with the parameter `values` get from now on."""
        raise UnsupportedError("This backend cannot pass values to the loss function.")

    def source(self, data: Any, *, training: bool, shard: bool) -> Source | None:
        """Adapt one of the framework's own loaders; None leaves `data` to the core.

        With `shard`, data that every rank holds alike is to be divided between them.
        """
        return None

    def accumulator(self, step: Step, train_data: Any) -> Accumulator | None:
        """For `drive`: the library that decides when `step`'s optimizer steps, if there is one."""
        return None

    def stateful(self, thing: Any) -> Stateful | None:
        """Adapt a native model or optimizer that `state_dict` alone would not restore."""
        return None

    def generator(self, thing: Any) -> Stateful | None:
        """Adapt `thing` if it is one of the framework's own random generators."""
        return None
