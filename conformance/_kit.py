"""What a backend provides so that the scenarios can run on it."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from types import MappingProxyType
from typing import Any

from hookcore import BaseTrainer, ConfigError, UnsupportedError

# On Windows that interface has no fixed name, and gloo takes the machine's own address.
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK} if _LOOPBACK else {}
_BUILT_IN = {
    "torch": "hookcore.conformance.kits.backends.torch_kit:TorchKit",
    "paddle": "hookcore.conformance.kits.backends.paddle_kit:PaddleKit",
    "jax": "hookcore.conformance.kits.backends.jax_kit:JaxKit",
    "jax-fused": "hookcore.conformance.kits.backends.jax_kit:FusedJaxKit",
    "paddle-fit": "hookcore.conformance.kits.hosts.paddle_fit_kit:PaddleFitKit",
    "paddle-engine": "hookcore.conformance.kits.hosts.paddle_engine_kit:PaddleEngineKit",
    "lightning": "hookcore.conformance.kits.hosts.lightning_kit:LightningKit",
    "transformers": "hookcore.conformance.kits.hosts.transformers_kit:TransformersKit",
    "keras-jax": "hookcore.conformance.kits.hosts.keras_backends:on_jax",
    "keras-torch": "hookcore.conformance.kits.hosts.keras_backends:on_torch",
}
_ALIASES = {"keras": "hookcore.conformance.kits.hosts.keras_backends:on_any"}
"""Further names for `load_kit`, which are no columns of the table."""
_GROUP = "hookcore.conformance"

Layer = tuple[Any, Any]
"""A NumPy matrix of shape (inputs, outputs), and a bias."""


class NotTested(Exception):
    """The kit cannot set a scenario up, which says nothing of what the product can do."""


class Kit(ABC):
    """Builds a backend's native objects. Scenarios compute with what all tensors share:
    arithmetic, indexing, `.sum(axis)` and `.mean()`."""

    name: str
    loader_is_seeded = True
    """Whether a dataset's use of the global RNG state is reproducible in `loader`."""
    has_boundary_before_epochs_end = True
    """Whether requests are served between an epoch's last iteration and `after_train_epoch`."""
    host_owns: frozenset[str] = frozenset()
    """For the kit of a host: the `Concern`s that it keeps for itself. A scenario about what
    hookcore's own loop does with one of them is not applicable."""
    untested: Mapping[str, str] = MappingProxyType({})
    """Why the kit cannot set up a scenario, by its name or by another concern that it is about."""

    @abstractmethod
    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer: ...

    @abstractmethod
    def dot(self, initial: Sequence[float]) -> Any:
        """A model with the one parameter `w`, for which `model(x)` is `(x * w).sum(1)`."""

    @abstractmethod
    def mlp(self, layers: Sequence[Layer], *, dropout: float = 0.0, batchnorm: bool = False) -> Any:
        """Linear layers with tanh, then dropout, between them.

        `batchnorm` normalises the input, with running statistics that move by a tenth.
        """

    @abstractmethod
    def group(self, **models: Any) -> Any:
        """One model that has `models` as attributes."""

    @abstractmethod
    def optimizer(self, model: Any, kind: str, lr: float) -> Any:
        """An optimizer whose learning rate can be set: "sgd", "momentum" (0.9) or "adamw" (decay
        0.01)."""

    @abstractmethod
    def halving_scheduler(self, optimizer: Any, lr: float) -> Any:
        """A native scheduler that starts at `lr` and halves it at each step."""

    @abstractmethod
    def plain_loop(
        self, model: Any, optimizer: Any, loss_fn: Callable[..., Any], batches: Iterable[Any]
    ) -> list[float]:
        """Train on NumPy batches without hookcore, and return the losses."""

    @abstractmethod
    def tensor(self, array: Any) -> Any: ...

    @abstractmethod
    def modes(self, model: Any) -> list[bool]:
        """Whether each dropout and normalisation layer is in training mode."""

    @abstractmethod
    def freeze_batchnorm(self, model: Any) -> None:
        """Put only the normalisation layer of an `mlp` into evaluation mode."""

    @abstractmethod
    def read_weights(self, checkpoint: Any) -> dict[str, Any]:
        """A checkpoint's weights as NumPy arrays, read with the framework alone."""

    def run_apart(self, scenario: str) -> Any:
        """The `Outcome` of the scenario of that name, if it needs another process than this."""
        return None

    def plain_trainer(self, model: Any, optimizer: Any) -> BaseTrainer:
        """For the kit of a host: the backend's own trainer, without hooks or a loss."""
        raise NotImplementedError

    def backward(self, model: Any, loss_fn: Callable[..., Any], batch: Any) -> Any:
        """Find the gradients without hookcore, and return what `Driver.before_update` takes."""
        raise NotTested(f"{self.name}'s kit cannot find gradients by itself.")

    def loader(
        self, dataset: Any, batch_size: int, *, shuffle: bool = False, workers: int = 0
    ) -> Any:
        """The framework's usual loader over an object with `__len__` and `__getitem__`."""
        raise UnsupportedError(f"{self.name} has no loader of its own.")

    def distributed_loader(self, dataset: Any, batch_size: int, *, shuffle: bool = False) -> Any:
        """A `loader` with the framework's own sampler for several processes."""
        raise UnsupportedError(f"{self.name} has no distributed sampler of its own.")

    def rank_environment(self, rank: int, world_size: int, ports: Sequence[int]) -> dict[str, str]:
        """What a launcher would set for one process, given `world_size + 1` free local ports."""
        raise NotTested(f"{self.name}'s kit does not run on several processes.")

    def join_ranks(self) -> int:
        """Do what a user's script must do first in such a process, and return the rank."""
        raise NotTested(f"{self.name}'s kit does not run on several processes.")


def _entry_points() -> dict[str, EntryPoint]:
    found = {name: EntryPoint(name, value, _GROUP) for name, value in _BUILT_IN.items()}
    return found | {it.name: it for it in entry_points(group=_GROUP) if it.name not in found}


def kit_names() -> list[str]:
    """The built-in backends, and those in the entry point group "hookcore.conformance"."""
    return list(_entry_points())


def load_kit(name: str) -> Kit:
    found = _entry_points() | {k: EntryPoint(k, it, _GROUP) for k, it in _ALIASES.items()}
    if name not in found:
        raise ConfigError(f"There is no backend {name!r}. There are: {', '.join(found)}.")
    kit: Kit = found[name].load()()
    return kit
