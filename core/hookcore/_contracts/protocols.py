"""The interfaces through which the one loop drives a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from hookcore._contracts.errors import ConfigError, UnsupportedError
from hookcore._contracts.options import UpdateOptions

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import NDArray

T = TypeVar("T")

Row = tuple[tuple[tuple[str, ...], int], Any]
"""`((names, samples), numbers)`: one batch's metrics, perhaps still on the device.

`numbers` is one weight, or one for each name, followed by a value for each name.
"""


class RepeatedLast(list[Any]):
    """A window whose last batch is the same on every rank, and must count only once."""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Tensors(ABC):
    """Recognising, moving and reading the framework's tensors."""

    device: Any

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def to_device(self, batch: Any) -> Any:
        """Put the arrays of a nested batch on the device."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        """Copy to the host. Floats that NumPy lacks become float32."""

    @abstractmethod
    def clone(self, tensor: Any) -> Any:
        """Copy on the device, free of any graph."""

    @abstractmethod
    def keep_scalar(self, value: Any) -> Any:
        """Return one number in a form that later steps cannot change; None if it is not one."""

    @abstractmethod
    def read(self, rows: Sequence[Any]) -> list[list[float]]:
        """Bring rows of numbers to the host. This is the only way that metrics get there."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def peak_memory(self) -> int | None:
        """The most bytes ever in use on an accelerator; None on a CPU."""
        return None

    def placement(self, tensor: Any) -> Any:
        """Plain data that `place` needs to make a tensor read from a file like `tensor`."""
        return None

    def place(self, stored: Any, placement: Any) -> Any:
        return stored


class Average(ABC):
    """A float32 moving average of the weights, kept on the device."""

    @abstractmethod
    def update(self, decay: float) -> None:
        """Set it to `decay * average + (1 - decay) * weights`."""

    @abstractmethod
    def tensors(self) -> dict[str, Any]:
        """The averages by name, valid until the next `update`."""

    @abstractmethod
    def load(self, values: Mapping[str, Any]) -> None: ...


class Weights(ABC):
    """The model, and its tensors under the names of the unwrapped model."""

    @abstractmethod
    def get_model(self) -> Any: ...

    def set_model(self, model: Any) -> None:
        raise ConfigError(
            "trainer.model cannot be replaced, because the optimizer holds its parameters. "
            "Change the model in place, or use trainer.set_weights."
        )

    @abstractmethod
    def tensors(self) -> dict[str, Any]:
        """Parameters and buffers, not copied, and valid until the next update."""

    @abstractmethod
    def parameter_names(self) -> set[str]:
        """The names in `tensors` that are not buffers."""

    @abstractmethod
    def load(self, values: Mapping[str, Any]) -> None:
        """Copy arrays or tensors in. The core has checked names and shapes."""

    @abstractmethod
    def average(self, *, include_buffers: bool) -> Average:
        """Start an average at the present weights. Buffers that it leaves out are copied."""

    @abstractmethod
    def training(self) -> AbstractContextManager[None]:
        """Surrounds `fit`."""

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode without gradients; each submodule's own mode comes back afterwards."""

    def keeping_buffers(self) -> AbstractContextManager[None]:
        """Undoes what forward passes do to the buffers."""
        return nullcontext()

    def extra_state(self) -> dict[str, Any]:
        """What the model must resume besides `tensors`."""
        return {}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        return None

    @property
    def forward_communicates(self) -> bool:
        """Whether all ranks must make the same number of forward passes in evaluation."""
        return False


class Scheduler(Protocol):
    """One of the framework's own learning-rate schedulers."""

    def step(self) -> None: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Step(ABC):
    """One optimizer and its loss function."""

    optimizer: Any
    options = UpdateOptions()

    def configure(self, options: UpdateOptions) -> None:
        self.options = options

    def run(self, batches: list[Any]) -> Collection[Row]:
        """Make one update from a window of batches."""
        self.backward(batches)
        return self.apply(skip=False)

    @abstractmethod
    def backward(self, batches: list[Any]) -> None:
        """Leave the weighted mean gradient, unscaled, over the window and all ranks."""

    @abstractmethod
    def apply(self, skip: bool) -> Collection[Row]:
        """Clip and step, unless told to skip or the options call for it."""

    @abstractmethod
    def outputs(self) -> dict[str, Any]:
        """What the loss function returned for the last batch, free of any graph."""

    @abstractmethod
    def skipped(self) -> int:
        """How many updates have been skipped."""

    @abstractmethod
    def forget_skipped(self) -> None:
        """A new run starts."""

    def set_skipped(self, count: int) -> None:
        """For a loop that makes its own updates, and so skips them itself."""
        raise UnsupportedError("This backend cannot count the updates that another loop skips.")

    def take_gradients(self, gradients: Any) -> None:
        """Stands in for `backward` in such a loop. Most frameworks keep them on the parameters."""
        if gradients is not None:
            raise ConfigError("Pass no gradients: this backend finds them on the parameters.")

    @abstractmethod
    def gradients(self) -> dict[str, Any]: ...

    @abstractmethod
    def grad_norm(self) -> float: ...

    @abstractmethod
    def loss_scale(self) -> float: ...

    @abstractmethod
    def get_lrs(self) -> list[float]:
        """Each group's learning rate; empty if the optimizer's rate cannot be set."""

    @abstractmethod
    def set_lrs(self, rates: list[float]) -> None: ...

    def lr(self) -> float | None:
        """The rate to report."""
        return next(iter(self.get_lrs()), None)

    def scale_updates(self, factor: float | None) -> None:
        """Apply a factor where `get_lrs` is empty. None means that no hook has one."""
        if factor not in (None, 1):
            raise ConfigError("The optimizer has no learning rate for a factor to multiply.")

    @abstractmethod
    def scheduler(self, native: Any) -> Scheduler | None:
        """Adapt `native`; or, given None, the scheduler that the optimizer owns, if any."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def check_state(self, state: dict[str, Any]) -> None:
        """Raise `CheckpointError` if `state` is another optimizer's, changing nothing."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def resume_differences(self) -> list[str]:
        """Why updates after a resume will not be the unbroken run's, if they will not."""
        return []


class Random(ABC):
    """The framework's global random state."""

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def get(self) -> Any: ...

    @abstractmethod
    def set(self, state: Any) -> None: ...


class Communicator:
    """Small messages between ranks, on the CPU. This base class serves a single process."""

    rank = 0
    world_size = 1

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        """The largest of each value over all ranks."""
        return values

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.all_gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def abandon(self) -> None:
        """This rank is leaving with an error: see that the others do not wait for it."""


class PendingWrite(Protocol):
    """A snapshot on its way to disk. Its methods run on the writer's thread."""

    def write(self) -> None: ...

    def nonfinite(self, names: Collection[str]) -> str | None:
        """The first of `names` that holds NaN or infinity."""


class Writer(ABC):
    """Named tensors in the framework's own file format."""

    @abstractmethod
    def snapshot(
        self, folder: Path, stem: str, tensors: dict[str, Any], *, shared: bool
    ) -> PendingWrite:
        """Copy `tensors` out of training's way. All ranks call it for what is `shared`."""

    @abstractmethod
    def read(self, folder: Path, stem: str) -> dict[str, Any]:
        """Read whole tensors onto the host, running no code from the file."""

    @abstractmethod
    def to_safetensors(self, tensors: dict[str, Any], path: Path | None) -> None:
        """Write one safetensors file. Ranks that only take part in gathering pass None."""

    @abstractmethod
    def from_safetensors(self, path: Path) -> dict[str, Any]: ...

    def release(self) -> None:
        """Free the snapshot buffers."""
        return None


class Source(ABC):
    """The batches of one loader, and the way back to a position among them."""

    kind: str
    """Stored in checkpoints, to know whose state it is. Without one, the class's name stands in."""

    exact = False
    """Whether `length` can be trusted."""

    repeats_last_batch = False
    """Whether every rank was given the whole of the last batch, as it was too small to divide."""

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__.lstrip("_"))

    @abstractmethod
    def length(self) -> int | None: ...

    @abstractmethod
    def open(self, epoch: int) -> Iterator[Any]: ...

    @abstractmethod
    def reopen(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        """Go on after `position` batches. The global random state is as `open` found it."""

    def state(self) -> Any:
        return None

    def state_between_passes(self) -> Any:
        """What carries over from one whole pass to the next, for evaluation data."""
        return self.state()

    def load(self, state: Any) -> None:
        """Restore a `state` taken between two epochs."""
        return None

    def signature(self) -> dict[str, Any]:
        """Facts that must stay the same for a resume to be exact."""
        return {}

    def close(self) -> None:
        return None


class Profiler(Protocol):
    """The framework's own profiler."""

    def start(self) -> None: ...
    def step(self) -> None: ...
    def stop(self) -> None: ...


class Engine(ABC):
    """Everything that a backend supplies."""

    name: str
    tensors: Tensors
    weights: Weights
    random: Random
    ranks: Communicator
    writer: Writer

    @abstractmethod
    def step(self, optimizer: Any, loss_fn: Any, trains: tuple[str, ...] | None) -> Step: ...

    @abstractmethod
    def evaluator(self, fn: Any) -> Callable[[Any, int], tuple[dict[str, Any], Row]]:
        """Return a function from a batch and its index to `fn`'s outputs and metrics."""

    @abstractmethod
    def predictor(self, fn: Any) -> Callable[[Any, int], Any]: ...

    @abstractmethod
    def profiler(self, folder: Path) -> Profiler: ...

    def source(self, data: Any, *, training: bool, shard: bool) -> Source | None:
        """Adapt one of the framework's own loaders; None leaves `data` to the core.

        With `shard`, data that every rank holds alike is to be divided between them.
        """
        return None

    def stateful(self, thing: Any) -> Stateful | None:
        """Adapt a native model or optimizer that `state_dict` alone would not restore."""
        return None

    def generator(self, thing: Any) -> Stateful | None:
        """Adapt `thing` if it is one of the framework's own random generators."""
        return None
