"""A model's tensors, modes and averages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hookcore._contracts.errors import ConfigError, UnsupportedError
from hookcore._contracts.protocols.tensors import Tensors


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

    def renamed(
        self, weights: dict[str, Any], folder_name: str, adapter_config: Mapping[str, Any]
    ) -> tuple[dict[str, Any], Collection[str]]:
        """Another library's stored weights under the names in `tensors`, and the names that they
        are meant to cover, which for an adapter are not all."""
        return weights, self.tensors().keys()

    def extra_state(self) -> dict[str, Any]:
        """What the model must resume besides `tensors`."""
        return {}

    def load_beside_weights(self, extra_state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take as much of another run's as belongs to its weights. RNG state does not."""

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

    def layers(self) -> Mapping[str, Any]:
        """The model's layers by name, without wrappers. A run's identity has their settings."""
        return {}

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
