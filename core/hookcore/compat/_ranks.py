"""The dialects' globals for several processes are answered by the trainer whose hooks ran last."""

from __future__ import annotations

import os
import weakref

from hookcore import BaseTrainer

_followed: weakref.WeakValueDictionary[str, BaseTrainer] = weakref.WeakValueDictionary()


def follow(trainer: BaseTrainer) -> None:
    if _followed.get("latest") is not trainer:
        _followed["latest"] = trainer


def latest() -> BaseTrainer | None:
    return _followed.get("latest")


def launchers(name: str, paddles_name: str, default: int) -> int:
    """Before there is a trainer, as in a hook's constructor, the launcher's variables answer."""
    return int(os.environ.get(name) or os.environ.get(paddles_name) or default)


def rank() -> int:
    trainer = latest()
    return trainer.rank if trainer else launchers("RANK", "PADDLE_TRAINER_ID", 0)
