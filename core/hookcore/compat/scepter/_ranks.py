"""scepter's globals for several processes, answered by the trainer whose hooks ran last."""

from __future__ import annotations

import os
import weakref
from typing import Any

from hookcore import BaseTrainer, ConfigError
from hookcore.compat._view import not_provided

_followed: weakref.WeakValueDictionary[str, BaseTrainer] = weakref.WeakValueDictionary()


def follow(trainer: BaseTrainer) -> None:
    _followed["latest"] = trainer


def _latest() -> BaseTrainer | None:
    return _followed.get("latest")


class _Environment:
    """Before there is a trainer, as in a hook's constructor, the launcher's variables answer."""

    @property
    def rank(self) -> int:
        trainer = _latest()
        return trainer.rank if trainer else _variable("RANK", "PADDLE_TRAINER_ID", 0)

    @property
    def world_size(self) -> int:
        trainer = _latest()
        return trainer.world_size if trainer else _variable("WORLD_SIZE", "PADDLE_TRAINERS_NUM", 1)

    data_group_world_size = world_size

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def device_id(self) -> Any:
        trainer = _latest()
        return trainer.device if trainer else _variable("LOCAL_RANK", "PADDLE_LOCAL_RANK", 0)

    @property
    def seed(self) -> int | None:
        trainer = _latest()
        return trainer.seed if trainer else None

    def __getattr__(self, name: str) -> Any:
        raise not_provided("we", name, self)


def _variable(name: str, paddles_name: str, default: int) -> int:
    return int(os.environ.get(name) or os.environ.get(paddles_name) or default)


we = _Environment()


def barrier() -> None:
    """Wait for all ranks."""
    if (trainer := _latest()) is not None:
        trainer.barrier()
    elif we.is_distributed:
        raise ConfigError("barrier() needs a trainer. Call it in a stage, not in a constructor.")
