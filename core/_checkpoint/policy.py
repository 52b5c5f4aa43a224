"""What a run's checkpoints are held to."""

from typing import Any, NamedTuple


class CheckpointPolicy(NamedTuple):
    """`CheckpointHook` explains each."""

    keep: int | None = 3
    keep_best: int = 1
    background: bool = True
    remote: str | None = None
    storage_options: dict[str, Any] | None = None
    remote_timeout: float = 120.0
