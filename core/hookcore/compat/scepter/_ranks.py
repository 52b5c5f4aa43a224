"""scepter's globals for several processes, answered by the trainer whose hooks ran last."""

from __future__ import annotations

from typing import Any

from hookcore import ConfigError
from hookcore.compat._ranks import latest, launchers, rank
from hookcore.compat._view import not_provided


class _Environment:
    """Before there is a trainer, as in a hook's constructor, the launcher's variables answer."""

    @property
    def rank(self) -> int:
        return rank()

    @property
    def world_size(self) -> int:
        trainer = latest()
        return trainer.world_size if trainer else launchers("WORLD_SIZE", "PADDLE_TRAINERS_NUM", 1)

    data_group_world_size = world_size

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def device_id(self) -> Any:
        trainer = latest()
        return trainer.device if trainer else launchers("LOCAL_RANK", "PADDLE_LOCAL_RANK", 0)

    @property
    def seed(self) -> int | None:
        trainer = latest()
        return trainer.seed if trainer else None

    def __getattr__(self, name: str) -> Any:
        raise not_provided("we", name, self)


we = _Environment()


def barrier() -> None:
    """Wait for all ranks."""
    if (trainer := latest()) is not None:
        trainer.barrier()
    elif we.is_distributed:
        raise ConfigError("barrier() needs a trainer. Call it in a stage, not in a constructor.")
