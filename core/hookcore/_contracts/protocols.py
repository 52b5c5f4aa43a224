"""The interfaces through which the one loop drives a framework."""

from __future__ import annotations

import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from hookcore._contracts.digests import host_digest
from hookcore._contracts.errors import ConfigError, UnsupportedError, warn
from hookcore._contracts.options import UpdateOptions

if TYPE_CHECKING:
    from pathlib import Path

    from numpy.typing import NDArray

T = TypeVar("T")

SAMPLED = 16
"""About how many elements `Tensors.sample` takes."""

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
    _has_asked = False

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def to_device(self, batch: Any) -> Any:
        """Put the arrays of a nested batch on the device."""

    def send_ahead(self, batch: Any) -> Any:
        """What the thread of `prefetch` does with a batch."""
        return self.to_device(batch)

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

    def accelerator_use(self) -> dict[str, float]:
        """ "memory_bytes" and "busy_percent", as far as the framework knows them."""
        return {}

    def norms(self, tensors: Sequence[Any]) -> list[float]:
        """Each one's L2 norm, in one read of the device."""
        import numpy as np

        return [float(np.linalg.norm(self.to_numpy(it).ravel() * np.float64(1))) for it in tensors]

    def sample(self, tensors: Sequence[Any]) -> list[list[float]]:
        """A few elements from all over each, the same ones each time, without reading the rest."""
        flat = [self.to_numpy(it).ravel() for it in tensors]
        return [it[:: it.size // SAMPLED + 1].tolist() for it in flat]

    def digests(self, values: Sequence[Any]) -> Any:
        """A 32-bit number for each tensor, array or plain value, perhaps still on the device."""
        return [host_digest(self.to_numpy(it) if self.is_tensor(it) else it) for it in values]

    def read_digests(self, digests: Sequence[Any]) -> list[list[int]]:
        return list(digests)

    def ask_for_weight(self, doubt: str) -> None:
        """Say once that a batch's size is not certain."""
        if not self._has_asked:
            self._has_asked = True
            warn(
                f"The number of samples in a batch is not clear: {doubt}. Means and accumulated "
                'gradients depend on it, so return it with the loss, as {"loss": ..., "weight": n}.'
            )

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
    def load(self, values: Mapping[str, Any]) -> None:
        """Take what `own_tensors` gave, here or in an earlier run."""

    def own_tensors(self) -> dict[str, Any]:
        """`tensors`, without the parameters that no update has moved, of which it has no copy."""
        return self.tensors()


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

    def as_in_training(self) -> AbstractContextManager[None]:
        """Inside, the tensors are in the form that they have in training mode."""
        return nullcontext()

    def aliases(self) -> dict[str, str]:
        """For each further name of a tied parameter, its first name."""
        return {}

    def trainable(self) -> dict[str, bool]:
        """For each of `parameter_names`, in the model's order, whether updates move it."""
        parameters = self.parameter_names()
        return {name: True for name in self.tensors() if name in parameters}

    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        """Names that the model lacks are passed over. Frozen in `before_update`, one stays put."""
        if flags:
            raise UnsupportedError("This backend cannot freeze or thaw a parameter.")

    def has_statistics(self) -> bool:
        """Whether a forward pass in training may move running statistics."""
        return bool(self.tensors().keys() - self.parameter_names())

    def modes(self) -> dict[str, bool]:
        """For each layer, whether it is in training mode."""
        return {}

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        return None

    def watch_updates(self) -> None:
        """From now on, `updated` must be right about parameters that are thawed for a while."""
        return None

    def before_own_update(self) -> None:
        """A loop or a `step_fn` is about to make an update that no `Step` will see."""
        return None

    def updated(self) -> set[str]:
        """The parameters that are trainable, or have been since `watch_updates`."""
        return {name for name, flag in self.trainable().items() if flag}

    def digester(self, tensors: Tensors) -> tuple[list[str], Callable[[], Any]]:
        """The parameters' names, and what gives `Tensors.digests` of them as they then are."""
        names = list(self.trainable())
        return names, lambda: tensors.digests(list(map(self.tensors().__getitem__, names)))

    def copy_from_main(self) -> None:
        """Give every rank rank 0's weights, where no `Step` does."""
        return None

    def replace_buffer(self, name: str, value: Any) -> None:
        """Add a buffer, give it another shape, or with None remove it."""
        raise UnsupportedError(f"This backend cannot add or resize the buffer {name}.")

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

    def loss_row(self) -> tuple[Any, int]:
        """Numbers for `Tensors.read`, and the place of the last batch's loss among them."""
        return [self.outputs().get("loss", 0.0)], 0

    def has_weight(self) -> bool:
        """Whether `outputs` has a "weight"."""
        return False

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

    def map_gradients(self, fn: Callable[[str, Any], Any], names: Collection[str]) -> None:
        """Replace each of these that `gradients` has with `fn(name, gradient)`."""
        raise UnsupportedError("This backend cannot replace gradients.")

    def trained_names(self) -> Collection[str] | None:
        """The parameters that this optimizer moves unless they are frozen; None if unknown."""
        return None

    def keep_window_outputs(self) -> None:
        """`window_outputs` will be called."""
        return None

    def window_outputs(self) -> list[dict[str, Any]]:
        """`outputs` for each batch of the window. Over all ranks, each sample is there once."""
        return [self.outputs()]

    def training(self) -> AbstractContextManager[None]:
        """Surrounds the updates, for an optimizer that trains on other weights than it evaluates.

        Afterwards the model has those to evaluate.
        """
        return nullcontext()

    def evaluation_weights(self) -> dict[str, Any]:
        """Inside `training`: the weights to evaluate, where they are not the model's."""
        return {}

    def settings(self) -> dict[str, Any]:
        """The optimizer's options as plain data, but for the rates of `get_lrs`."""
        return {}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        """Put back some of `settings`, if `load_state_dict` can overwrite them."""
        return None

    def has_schedule(self) -> bool:
        """Whether a native scheduler has been built for the optimizer."""
        return False

    def idle_scheduler(self) -> str | None:
        """The name of such a scheduler that nothing has stepped."""
        return None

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

    def scale_other_updates(self, factor: float) -> None:
        """Apply a factor to any parameters that none of the rates in `get_lrs` acts on."""
        return None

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

    def digest(self) -> int:
        return zlib.crc32(pickle.dumps(self.get()))


class Communicator:
    """Small messages between ranks, on the CPU. This base class serves a single process."""

    rank = 0
    world_size = 1

    def maximum(self, values: Sequence[float]) -> Sequence[float]:
        """The largest of each value over all ranks."""
        return values

    def maximum_later(self, values: Sequence[float]) -> Callable[[], Sequence[float]]:
        """Send now, and wait for `maximum` only when the result is called."""
        largest = self.maximum(values)
        return lambda: largest

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.all_gather(value if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def before_gradients(self) -> None:
        """The framework is about to send gradients, perhaps with a shorter time-out than ours."""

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

    def read_own(self, folder: Path, stem: str, *, is_model: bool) -> dict[str, Any]:
        """`read` for a resume, in which a rank needs only its own part of a sharded tensor."""
        return self.read(folder, stem)

    @abstractmethod
    def to_safetensors(self, tensors: dict[str, Any], path: Path | None) -> None:
        """Write one safetensors file. Ranks that only take part in gathering pass None."""

    @abstractmethod
    def from_safetensors(self, path: Path) -> dict[str, Any]: ...

    def release(self) -> None:
        """Free the snapshot buffers."""
        return None


class Layout(NamedTuple):
    """How a `Source` divides one order of units among the ranks."""

    total: int
    """The units of an epoch: samples if it `splits`, and otherwise whole batches."""
    size: int
    """The units of one rank's batch."""
    ranks: int
    splits: bool = True
    drop_last: bool = False

    @property
    def width(self) -> int:
        return self.size * self.ranks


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

    def batch_size(self) -> int | None:
        """The samples in a full batch of one rank."""
        return self.signature().get("batch size")

    # For a source whose epochs can be divided anew

    def layout(self) -> Layout | None:
        return None

    def can_repeat(self, state: Any, signature: dict[str, Any]) -> bool:
        """Whether `origin` can describe the epoch of the source that saved these."""
        return True

    def origin(self, saved: dict[str, Any]) -> tuple[Any, int]:
        """Plain data for `order`, and how many of its units the run of a saved `Feed` had used."""
        size, ranks = saved["layout"]
        return None, saved["position"] * size * ranks

    def order(self, epoch: int, origin: Any, state: Any) -> Sequence[Any]:
        """An epoch's units. Without `origin` they depend on no layout; `state` is as in `reopen`,
        or None when the epoch begins."""
        raise NotImplementedError

    def read(self, epoch: int, position: int, units: Sequence[Any], state: Any) -> Iterator[Any]:
        """This rank's batches of `units`, of which the first is at `position`."""
        raise NotImplementedError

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

    def check_data_can_be_divided(self) -> None:
        """Raise if ranks that must see the same samples would be given different ones."""
        return None

    def set_values(self, values: Mapping[str, float]) -> None:
        """All that functions with the parameter `values` get from now on."""
        raise UnsupportedError("This backend cannot pass values to the loss function.")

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
