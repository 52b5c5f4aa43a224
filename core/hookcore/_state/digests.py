"""Small numbers that differ whenever a batch, a generator or a weight differs by one bit."""

from collections.abc import Callable, Sequence
from typing import Any

from hookcore._contracts.protocols import Engine
from hookcore._data.batches import leaves
from hookcore._data.random_digests import RandomDigests


class Digests(RandomDigests):
    """What `trainer.digests()` gives. Those of tensors stay on the device until `read`."""

    def __init__(self, engine: Engine, loss: Callable[[], tuple[Any, int]]) -> None:
        super().__init__(engine.random)
        self._tensors = engine.tensors
        self._names, self._of_parameters = engine.weights.digester(engine.tensors)
        self._loss = loss

    @property
    def names(self) -> Sequence[str]:
        """The parameters, as they were when this object was made."""
        return self._names

    @property
    def method(self) -> str:
        """It differs between a CPU and an accelerator, whose digests cannot be compared."""
        return self._tensors.digest_method

    def of_weights(self) -> Any:
        """One for each of `names`, of this rank's own part."""
        return self._of_parameters()

    def of_batches(self, batches: list[Any]) -> Any:
        """One for each leaf."""
        batch = batches[0] if len(batches) == 1 else batches
        if type(batch) is tuple or type(batch) is list:
            for item in batch:
                if not hasattr(type(item), "shape"):  # the item would work its shape out
                    break
            else:
                return self._tensors.digests(batch)
        return self._tensors.digests(list(leaves(batch)))

    def of_loss(self) -> Any:
        """The loss of the iteration's last batch, for `read_losses`."""
        return self._loss()

    def read(self, digests: Sequence[Any]) -> list[list[int]]:
        """Bring results of `of_weights` and `of_batches` to the host."""
        return self._tensors.read_digests(digests)

    def read_losses(self, losses: Sequence[Any]) -> list[float]:
        rows = self._tensors.read([row for row, _ in losses])
        return [row[at] for row, (_, at) in zip(rows, losses, strict=True)]
