"""What the three dialects' views of a run have in common."""

from __future__ import annotations

import logging
from typing import Any, ClassVar

from hookcore import BaseTrainer, ConfigError
from hookcore._contracts.errors import suggest
from hookcore.hooks import LrHook


class NotProvided(ConfigError, AttributeError):
    """A dialect lacks an attribute. As an `AttributeError`, it lets `hasattr` say no."""


def not_provided(owner: str, name: str, thing: object) -> NotProvided:
    known = [it for it in dir(thing) if not it.startswith("_")]
    return NotProvided(f"hookcore does not provide {owner}.{name}.{suggest(name, known)}")


def alias(name: str) -> Any:
    """A read-only attribute of a `View` that is the trainer's `name`."""
    return property(lambda view: getattr(view.native, name))


class View:
    """A trainer under another system's names. Hooks may leave attributes of their own on it."""

    called: ClassVar[str]
    """What the system's hooks call it, for errors."""
    without_effect: ClassVar[tuple[str, ...]] = ()
    """Attributes whose assignment steers the system's own loop, and would not steer ours."""

    optimizer = alias("optimizer")

    def __init__(self, trainer: BaseTrainer) -> None:
        self.native = trainer
        """The hookcore trainer."""
        self._stage = "after_init"
        self._caller: Any = None
        # Only rank 0 speaks, but an error on any rank is heard.
        self.logger = logging.getLogger("hookcore" if trainer.is_main else "hookcore.other_ranks")
        if not trainer.is_main:
            self.logger.setLevel(logging.ERROR)

    def enter(self, stage: str, caller: object) -> None:
        vars(self).update(_stage=stage, _caller=caller)

    def __getattr__(self, name: str) -> Any:
        member = getattr(type(self), name, None)
        if isinstance(member, property):  # it has raised; let it say why
            return member.__get__(self)
        raise not_provided(self.called, name, self)

    def __setattr__(self, name: str, value: Any) -> None:
        member = getattr(type(self), name, None)
        if name in self.without_effect or (isinstance(member, property) and member.fset is None):
            raise NotProvided(f"hookcore does not let a hook set {self.called}.{name}.")
        super().__setattr__(name, value)

    @property
    def model(self) -> Any:
        return self.native.model

    @model.setter
    def model(self, model: Any) -> None:
        self.native.model = model

    @property
    def lr_scheduler(self) -> Any:
        """The native scheduler that `LrHook` was given, or None."""
        return next((it.scheduler for it in self.native.hooks if isinstance(it, LrHook)), None)

    @property
    def work_dir(self) -> str:
        if self.native.work_dir is None:
            raise NotProvided(f"A hook reads {self.called}.work_dir. Give the Trainer a work_dir.")
        return str(self.native.work_dir)

    def _latest_of(self, prefix: str) -> dict[str, float]:
        """The latest metrics named `{prefix}/...`, without the prefix."""
        metrics = self.native.metrics
        names = [it for it in metrics.names() if it.startswith(f"{prefix}/")]
        return {name.removeprefix(f"{prefix}/"): metrics.latest(name) for name in names}

    def _iters_done(self) -> int:
        """A counter that is raised after an iteration's hooks have run."""
        return self.native.iter if self._stage.endswith("_train_iter") else self.native.step
