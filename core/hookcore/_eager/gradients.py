"""What PyTorch and Paddle each supply for the gradients on their parameters."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

from hookcore._eager.optimizers import EagerOptimizers


class EagerGradients(EagerOptimizers):
    @abstractmethod
    def backpropagate(self, loss: Any) -> None: ...

    @abstractmethod
    def masked(self, gradient: Any, is_void: Any) -> Any:
        """`gradient`, or zeros if the scalar `is_void` is true, without reading that."""

    def can_mask(self) -> bool:
        return True

    @abstractmethod
    def without_sync(self) -> AbstractContextManager[Any]:
        """Inside, a model that the user has wrapped or sharded keeps its gradients on this rank."""

    @abstractmethod
    def broadcast(self, parameters: list[Any]) -> None:
        """Overwrite them with rank 0's."""

    @abstractmethod
    def average_gradients(self, parameters: list[Any]) -> None:
        """Over ranks. A rank that has no gradient for one counts as zeros."""

    @abstractmethod
    def zero_gradients(self) -> None: ...

    @abstractmethod
    def scale_gradients(self, factor: Any) -> None: ...

    @abstractmethod
    def clip_gradients(self) -> Any:
        """Return their `norm` before, if the options have needed it."""

    @abstractmethod
    def norm(self) -> Any:
        """The gradients' global L2 norm, on the device."""
