"""Small numbers that differ whenever a batch, a generator or a weight differs by one bit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from hookcore._contracts.protocols import Engine, Step, Tensors
from hookcore._data.batches import contents
from hookcore._data.random_state import digests_of_generators


class Digests:
    """Makes checksums (digests) of the training state. `trainer.digests()` returns one. The digests
    of tensors stay on the device until `read`."""

    def __init__(
        self,
        engine: Engine,
        steps: Collection[Step],
        loss: Callable[[], tuple[Any, int]],
        rates: Callable[[], tuple[float | None, ...]],
    ) -> None:
        self._tensors, self._random = engine.tensors, engine.random
        self._array_types: set[type] = set()
        self._names, self._of_parameters = engine.weights.digester(engine.tensors)
        self._keys, self._loss, self._rates = engine.keys(steps), loss, rates

    @property
    def names(self) -> Sequence[str]:
        """The names of the parameters, as they were when this object was made."""
        return self._names

    @property
    def method(self) -> str:
        """How digests are computed. Those from a CPU and an accelerator cannot be compared."""
        return self._tensors.digest_method

    def of_weights(self) -> Any:
        """A digest of this rank's part of each parameter in `names`."""
        return self._of_parameters()

    def of_batches(self, batches: list[Any]) -> Any:
        """A digest of each leaf of the batches."""
        batch = batches[0] if len(batches) == 1 else batches
        is_flat = type(batch) in (tuple, list) and self._array_types.issuperset(map(type, batch))
        return self._tensors.digests(
            batch if is_flat else list(contents(batch, self._is_array, {}))
        )

    def _is_array(self, value: Any) -> bool:
        if self._tensors.is_tensor(value) or hasattr(type(value), "tobytes"):
            self._array_types.add(type(value))
        return type(value) in self._array_types

    def of_generators(self) -> tuple[int, int, int]:
        """Digests of the global RNG states of Python, NumPy and the framework. These are plain
        numbers, and need no `read`."""
        return digests_of_generators(self._random)

    def of_keys(self) -> Any:
        """Digests of JAX's PRNG keys in the model and for the loss function, for `read_keys`."""
        return self._keys and self._keys.take()

    def of_rates(self) -> tuple[float | None, ...]:
        """The learning rate of each group of each optimizer; None where it is hidden."""
        return self._rates()

    def of_loss(self) -> Any:
        """The loss of the iteration's last batch, for `read_losses`."""
        return self._loss()

    def read(self, digests: Sequence[Any]) -> list[list[int]]:
        """Copy the results of `of_weights` and `of_batches` from the device."""
        return self._tensors.read_digests(digests)

    def read_keys(self, keys: Sequence[Any]) -> Sequence[int | None]:
        """Read the results of `of_keys`. Each is None on a backend without PRNG keys."""
        return [None] * len(keys) if self._keys is None else self._keys.read(keys)

    def read_losses(self, losses: Sequence[Any]) -> list[float]:
        """Read the results of `of_loss`."""
        rows = self._tensors.read([row for row, _ in losses])
        return [row[at] for row, (_, at) in zip(rows, losses, strict=True)]


def digests_of(named: Mapping[str, Any], tensors: Tensors) -> dict[str, int]:
    """Of this rank's part of each, without a message or a copy."""
    [found] = tensors.read_digests([tensors.digests(list(named.values()))]) if named else [[]]
    return dict(zip(named, found, strict=True))
