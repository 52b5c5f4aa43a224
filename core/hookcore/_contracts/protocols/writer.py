"""A checkpoint's tensor files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from pathlib import Path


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
