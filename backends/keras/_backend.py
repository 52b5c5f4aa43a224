"""What differs between Keras' backends: their tensors, and how a step is watched."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import keras

from hookcore import UnsupportedError
from hookcore.backends.keras import _private
from hookcore.engine import Profiler, Tensors

Logs = dict[str, Any]
"""What Keras' step returns: its metrics so far in this epoch or pass."""
Outputs = dict[str, Any]
"""What hooks get of one batch."""
Review = Callable[[list[Any], list[Any], Outputs], list[Any] | None]
"""Takes gradients, their variables and the outputs. It returns that very list, or other gradients
with None for a variable that is to stay put, or None for no update."""
Replacement = tuple[Any, str, Any]


class Update(NamedTuple):
    """How the hooks take part in one training step."""

    review: Review | None
    frozen: frozenset[int]
    """The ids of variables that get no gradient."""
    factor: Callable[[], float | None]
    """What multiplies the learning rate of the `scheduled` optimizers."""
    scheduled: tuple[Any, ...]
    wants_predictions: bool


class WithVariables(Tensors):
    """Lets hooks log and probe a `keras.Variable` as they would the tensor that it holds."""

    def is_tensor(self, value: object) -> bool:
        return super().is_tensor(value) or isinstance(value, keras.Variable)  # type: ignore[safe-super]

    def to_numpy(self, tensor: Any) -> Any:
        return super().to_numpy(_held_by(tensor))  # type: ignore[safe-super]

    def clone(self, tensor: Any) -> Any:
        return super().clone(_held_by(tensor))  # type: ignore[safe-super]

    def keep_scalar(self, value: Any) -> Any:
        is_variable = isinstance(value, keras.Variable)
        return super().keep_scalar(self.clone(value) if is_variable else value)  # type: ignore[safe-super]

    def norms(self, tensors: Sequence[Any]) -> list[float]:
        return super().norms(list(map(_held_by, tensors)))


def _held_by(value: Any) -> Any:
    return value.value if isinstance(value, keras.Variable) else value


class Backend(ABC):
    """Makes one step at a time with the model's own `train_step`, `test_step` or `predict_step`.

    Between two steps the model's variables hold their values, so anyone can read or set them.
    """

    tensors: Tensors

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def begin_call(self, optimizers: Sequence[Any]) -> None:
        """The model may have been built or compiled since the last call."""

    @abstractmethod
    def train(self, batch: Any, update: Update) -> tuple[Logs, Outputs]: ...

    @abstractmethod
    def test(self, batch: Any) -> tuple[Logs, Outputs]: ...

    @abstractmethod
    def predict(self, batch: Any) -> Any: ...

    @abstractmethod
    def blend(self, averages: list[Any], weights: list[Any], decay: float) -> list[Any]:
        """`decay * average + (1 - decay) * weight` of each, which uses up `averages`."""

    @abstractmethod
    def to_host(self, tensor: Any) -> Any:
        """A NumPy array of the same data type, which may share its memory."""

    @abstractmethod
    def from_host(self, array: Any) -> Any: ...

    @abstractmethod
    def profiler(self, folder: Path) -> Profiler: ...

    def set_training(self, is_training: bool) -> None:
        """For native modules within the model. Keras' layers are told in each call."""
        return None

    def evaluating(self) -> AbstractContextManager[object]:
        return nullcontext()


@contextmanager
def replaced(replacements: Sequence[Replacement]) -> Iterator[None]:
    """Like `patched` for each owner, name and value, but past the tracking in Keras' `setattr`,
    which takes longer than a small step."""
    before = [(vars(owner), name, vars(owner).get(name, ...)) for owner, name, _ in replacements]
    for owner, name, value in replacements:
        owner.__dict__[name] = value
    try:
        yield
    finally:
        for attributes, name, value in reversed(before):
            if value is ...:
                del attributes[name]
            else:
                attributes[name] = value


def listeners(model: Any, note: Callable[[str, Any], None]) -> list[Replacement]:
    """With these in place, a step tells `note` its own "loss" and "y_pred"."""

    def compute_metrics(x: Any, y: Any, y_pred: Any, *arguments: Any, **options: Any) -> Any:
        note("y_pred", y_pred)
        return of_model(x, y, y_pred, *arguments, **options)

    def noting_loss(update_state: Any) -> Any:
        def update(values: Any, *arguments: Any, **options: Any) -> Any:
            note("loss", values.mean() if getattr(values, "ndim", 0) else values)
            return update_state(values, *arguments, **options)

        return update

    of_model = model.compute_metrics
    trackers = {id(it): it for it in model.metrics if it.name == "loss"}.values()
    of_trackers = [(it, "update_state", noting_loss(it.update_state)) for it in trackers]
    return [(model, "compute_metrics", compute_metrics), *of_trackers]


def scaled_rates(optimizers: Sequence[Any], factor: Any) -> list[Replacement]:
    """With these in place, the optimizers' schedules are multiplied by `factor`, if it is given."""

    def scaled(rate: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: rate() * factor

    name = _private.RATE_METHOD
    return [] if factor is None else [(it, name, scaled(getattr(it, name))) for it in optimizers]


def outputs_from(noted: Mapping[str, Any], *, with_predictions: bool) -> Outputs:
    """A model that returns a dict gives its entries in the place of "y_pred"."""
    predicted = noted.get("y_pred")
    outputs = dict(predicted) if isinstance(predicted, Mapping) else {}
    outputs = {
        name: it
        for name, it in outputs.items()
        if getattr(it, "ndim", None) == 0 or (with_predictions and name not in ("loss", "weight"))
    }
    if with_predictions and not isinstance(predicted, Mapping | None):
        outputs["y_pred"] = predicted
    return outputs | ({"loss": noted["loss"]} if "loss" in noted else {})


@contextmanager
def allowing_no_gradient(gradients: list[Any], *, is_meant: bool) -> Iterator[None]:
    """Keras warns of a variable without a gradient, which is how a frozen one is passed over."""
    if not (is_meant and any(it is None for it in gradients)):
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")
        yield


def unusual_step(call: str) -> UnsupportedError:
    return UnsupportedError(
        "before_update and freezing need a train_step that gives the gradients of the model's "
        f"trainable variables to one call of self.optimizer.{call}, and this model's does not. "
        "Leave out the hook that uses them."
    )
