"""Processes that work together on one batch, as in tensor parallelism."""

from typing import Any

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Engine
from hookcore._data.batches import fingerprint


def check_shared(batches: list[Any], engine: Engine) -> None:
    """Raise on all ranks if two of one data rank have different batches."""
    own = engine.data_ranks.rank, fingerprint(batches, engine.tensors)
    first: dict[int, tuple[int, int | None]] = {}
    for rank, (data_rank, checksum) in enumerate(engine.ranks.all_gather(own)):
        peer, theirs = first.setdefault(data_rank, (rank, checksum))
        if checksum != theirs:
            raise ConfigError(
                f"The ranks {peer} and {rank} hold parts of one model, and have been given "
                "different batches. Give all ranks the whole data, or divide and shuffle it by "
                "trainer.data_rank and trainer.data_world_size."
            )
