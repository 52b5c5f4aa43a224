"""Someone else's trainer, in which hooks run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hookcore._contracts.options import EngineOptions
    from hookcore._contracts.protocols import Engine


class Concern(StrEnum):
    """A job that a host can keep for itself. What it does not keep, hookcore does."""

    UPDATE = "update"
    """The loss, the backward pass and the optimizer's step. Every host keeps it."""
    DATA = "data"
    """Reading, dividing and placing the batches, and when to evaluate."""
    CHECKPOINTS = "checkpoints"
    """Saving and loading the model and the optimizer. The hooks' state travels with them."""
    SCHEDULE = "schedule"
    """The base learning rate."""
    MODES = "modes"
    """Switching the model and the optimizer between training and evaluation."""
    SIGNALS = "signals"
    """SIGTERM and Ctrl-C."""
    SEEDING = "seeding"
    """The global RNG state."""
    LOGS = "logs"
    """A progress bar, and metrics that it logs at times of its own."""
    WEIGHTS = "weights"
    """It shards the weights and gradients in a way that hooks cannot follow."""


class Host(ABC):
    """One call of another trainer's `fit`, `evaluate` or `predict`: what that trainer owns, and
    how to ask things of it. A `Bridge` tells the hooks what it does."""

    name: str
    """As it stands in messages."""
    owns: frozenset[Concern]
    outputs_advice: str
    """How a user of this host gets a value into `trainer.outputs`, as a sentence."""
    padding: int | None = None
    """What it fills batches of different lengths with when it joins them, if it does."""
    has_static_model = False
    """Whether the model only describes a static program, and so can be neither called nor saved."""

    @abstractmethod
    def make_engine(self, model: Any, options: EngineOptions) -> Engine:
        """The hooks' access to the model and the optimizer."""

    @abstractmethod
    def evaluate_batch(self, model: Any, batch: Any) -> Any:
        """The default `eval_fn`, for a hook that evaluates data of its own."""

    @abstractmethod
    def evaluate(self) -> object:
        """Evaluate the validation data now, between two iterations."""

    @abstractmethod
    def stop(self) -> None:
        """Train no further."""

    def log(self, values: Mapping[str, Any]) -> None:
        """If it owns the logs: take numbers or scalar tensors that hooks have logged."""
        raise NotImplementedError

    def checkpoint_path(self) -> str | None:
        """If it owns the checkpoints: where `save` would write, or None if nothing is new."""
        raise NotImplementedError

    def save(self, path: str) -> None:
        """If it owns the checkpoints: write a whole one now, with `Bridge.state` in it."""
        raise NotImplementedError

    def needs_checkpoint(self, path: str) -> bool:
        """Whether it will load one that a hook has asked for, which then is not pruned."""
        return False

    def will_load_result(self) -> bool:
        """Whether it loads its best weights after the run. It then calls `Trainers.save_result`."""
        return False

    def default_hooks(self, given: Sequence[Any]) -> list[Any]:
        """Hooks that stand for its own options, and take the place of hookcore's defaults."""
        return []

    def evaluate_for_hook(self) -> dict[str, float] | None:
        """A hook evaluates `val_data`. Return the means, or None to leave it to the `eval_fn`."""
        return None

    def leaving_no_trace(self) -> AbstractContextManager[object]:
        """Surrounds the batches of a hook's own evaluation, which must not enter its metrics."""
        return nullcontext()

    def loss_scale(self) -> float | None:
        """If it scales the loss itself. It is asked only when a hook wants to know."""
        return None
