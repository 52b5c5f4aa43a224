from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every, Hook, Priority
from hookcore.hooks._training.point import has_passed, point


class FreezeHook(Hook):
    """Freezes parameters from the start of `fit`, and can unfreeze them later. Running statistics,
    such as BatchNorm's, are still updated.

    Args:
        pattern: A parameter's name, the name of a module that contains it, an fnmatch pattern, or a
            list of those.
        until: Unfreeze after this many iterations, or after a duration such as "2 epochs". None
            never unfreezes. Parameters that were already frozen stay frozen, unless the pattern
            matches no others.

    Example:
        ```python
        hook = FreezeHook("backbone", until="2 epochs")
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    priority = Priority.VERY_HIGH  # before an average copies what is trainable
    needs_weights = True

    def __init__(
        self,
        pattern: str | Sequence[str],
        until: int | str | Every | None = None,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        items = list(pattern) if isinstance(pattern, list | tuple) else [pattern]
        if not items or not all(isinstance(it, str) and it for it in items):
            raise ConfigError(f"FreezeHook needs a name or a list of names, not {pattern!r}.")
        # A name for each pattern, so that several need none from the user.
        name = name or f"{self.name}({', '.join(map(str, items))})"
        super().__init__(priority=priority, name=name)
        self.pattern, self.until = list(map(str, items)), until
        self._until = None if until is None else point(f"{self.name}'s until", until)
        self.frozen: list[str] = []
        """The parameters that it freezes, and thaws at `until`."""
        self.is_holding = self._was_loaded = False

    def after_init(self, trainer: BaseTrainer) -> None:
        self.frozen, self.is_holding = [], False

    def before_run(self, trainer: BaseTrainer) -> None:
        if trainer.task != "fit" or (trainer.step and self.frozen):  # the run goes on as it is
            return
        # What is its own shows only on the model as the user has given it.
        if held := [name for it in _peers(trainer) for name in it.frozen]:
            trainer.set_trainable(held, True)
        before = _trainable(trainer)
        trainer.set_trainable(self.pattern, False)
        self.frozen = sorted(before - _trainable(trainer))
        if self.until is not None:  # now, so that what cannot be thawed is found before training
            trainer.set_trainable(self.frozen or self.pattern, True)
            self.frozen = self.frozen or sorted(_trainable(trainer) - before)
        self.is_holding, self._was_loaded = True, False
        _hold(trainer)

    def after_resume(self, trainer: BaseTrainer) -> None:
        # The checkpoint has what was trainable. Only a new hook or a later `until` changes that.
        is_early = self.until is None or not has_passed(self._until, trainer)
        if is_early and not (self._was_loaded and self.is_holding):
            self.is_holding = True
            _hold(trainer)

    def before_train_iter(self, trainer: BaseTrainer) -> None:
        if self.is_holding and self.until is not None and has_passed(self._until, trainer):
            self.is_holding = False
            trainer.set_trainable(self.frozen, True)
            _hold(trainer)

    def get_triggered_stages(self) -> list[str]:
        is_own = type(self).before_train_iter is FreezeHook.before_train_iter
        idle = "before_train_iter" if is_own and self.until is None else None
        return [it for it in super().get_triggered_stages() if it != idle]

    def state_dict(self) -> dict[str, Any]:
        return {"is holding": self.is_holding}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.is_holding, self._was_loaded = state["is holding"], True


def _peers(trainer: BaseTrainer) -> list[FreezeHook]:
    return [it for it in trainer.hooks if isinstance(it, FreezeHook)]


def _trainable(trainer: BaseTrainer) -> set[str]:
    return {name for name, it in trainer.parameters().items() if it.trainable}


def _hold(trainer: BaseTrainer) -> None:
    """Where patterns overlap, a parameter is frozen while any hook holds it."""
    if patterns := [item for it in _peers(trainer) if it.is_holding for item in it.pattern]:
        trainer.set_trainable(patterns, False)
