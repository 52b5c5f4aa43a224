"""One optimizer's update."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, runtime_checkable

from hookcore._contracts.errors import ConfigError, UnsupportedError
from hookcore._contracts.options import UpdateOptions
from hookcore._contracts.protocols.tensors import Row


class RepeatedLast(list[Any]):
    """A window whose last batch is the same on every rank, and must count only once."""


class Borrowed(list[Any]):
    """The window of a rank that has run out of data. After its `own` batches come another
    rank's, so that it can take part in the update. Those have the weight 0."""

    own = 0
    repeated = range(0)
    """The places of those that are the same on every rank."""


def own_count(batches: list[Any]) -> int:
    """How many of a window's first batches are this rank's."""
    return batches.own if isinstance(batches, Borrowed) else len(batches)


def repeated_in(batches: list[Any]) -> range:
    """The places in a window of the batches that every rank has, and that count only once."""
    if isinstance(batches, RepeatedLast):
        return range(len(batches) - 1, len(batches))
    return batches.repeated if isinstance(batches, Borrowed) else range(0)


class Scheduler(Protocol):
    """One of the framework's own learning-rate schedulers."""

    def step(self) -> None: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@runtime_checkable
class Replayable(Protocol):
    """A scheduler that can follow a script whose settings have been edited."""

    def settings(self) -> dict[str, Any]:
        """As plain data, without anything that stepping changes."""

    def can_replay(self) -> bool: ...

    def replay(self) -> None:
        """Go back to how it was built, and step up to the present count."""


class Update(ABC):
    """From a window of batches to gradients, and from those to new weights."""

    options = UpdateOptions()
    part_size: Any = None
    """With `micro_batch`, the `PartSize` that this update has come to."""
    forward_ended_at = 0.0
    """`perf_counter()` after the latest window's forward passes, if known. It finds a slow rank."""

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
    def set_skipped(self, count: int) -> None:
        """For a new run, and for a loop that makes its own updates and so skips them itself."""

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

    @abstractmethod
    def grad_norm(self) -> float: ...

    @abstractmethod
    def loss_scale(self) -> float: ...


class LearningRates(ABC):
    """An optimizer's learning rates, and the native scheduler that may set them."""

    @abstractmethod
    def get_lrs(self) -> list[float]:
        """Each group's learning rate; empty if the optimizer's rate cannot be set."""

    @abstractmethod
    def set_lrs(self, rates: list[float]) -> None: ...

    def lr(self) -> float | None:
        """The rate to report."""
        return next(iter(self.get_lrs()), None)

    def lrs(self) -> Sequence[float | None]:
        """`lr`, and then every other rate that can be seen."""
        return self.get_lrs() or [self.lr()]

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

    def has_schedule(self) -> bool:
        """Whether a native scheduler has been built for the optimizer."""
        return False

    def idle_scheduler(self) -> str | None:
        """The name of such a scheduler that nothing has stepped."""
        return None


class OptimizerState(ABC):
    """What a checkpoint holds of an optimizer, and what a resume compares."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def check_state(self, state: dict[str, Any]) -> None:
        """Raise `CheckpointError` if `state` is another optimizer's, changing nothing."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def settings(self) -> dict[str, Any]:
        """The optimizer's options as plain data, but for the rates of `get_lrs`."""
        return {}

    def set_settings(self, settings: Mapping[str, Any]) -> None:
        """Put back some of `settings`, if `load_state_dict` can overwrite them."""
        return None

    def resume_differences(self) -> list[str]:
        """Why updates after a resume will not be the unbroken run's, if they will not."""
        return []


class Step(Update, LearningRates, OptimizerState):
    """One optimizer and its loss function."""

    optimizer: Any
