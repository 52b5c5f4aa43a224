"""Intervals, and hooks that act at one."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from hookcore._contracts.errors import ConfigError, real_number, whole_number
from hookcore._hook.base import Hook

if TYPE_CHECKING:
    from hookcore._hook.base import BaseTrainer

_UNITS = {
    spelling: meaning
    for spellings, meaning in {
        "iter iters iteration iterations step steps update updates": ("iter", 1),
        "epoch epochs": ("epoch", 1),
        "s sec secs second seconds": ("second", 1),
        "min mins minute minutes": ("second", 60),
        "h hr hrs hour hours": ("second", 3600),
    }.items()
    for spelling in spellings.split()
}
_TEXT = re.compile(r"\s*([-+]?[\d_.]+(?:e[-+]?\d+)?)?\s*([a-z]*)\s*")
_FORMS = 'Give a number of iterations, or a text such as "2 epochs" or "15 min".'


class Every:
    """An interval: `Every(500)`, `Every(2, "epochs")` or `Every("15 min")`.

    It has no state. Time is the run's own clock, which carries over a resume and is the
    same on every rank.
    """

    __slots__ = ("n", "unit")
    n: float
    unit: str
    """One of "iter", "epoch" and "second"."""

    def __init__(self, n: float | str | Every, unit: str = "iter") -> None:
        given = n
        if isinstance(n, Every):
            unit, n = n.unit, n.n
        elif isinstance(n, str):
            n, unit = _parse(n, unit)
        if not isinstance(unit, str) or unit.lower() not in _UNITS:
            raise ConfigError(f"The interval {given!r} has the unknown unit {unit!r}. {_FORMS}")
        self.unit, scale = _UNITS[unit.lower()]
        if self.unit == "second":
            self.n = real_number(f"The interval every={given!r}", n, above=0) * scale
        else:
            count = int(n) if isinstance(n, float) and n.is_integer() else n
            self.n = whole_number(f"The interval every={given!r}", count)

    def due_after_iter(self, trainer: BaseTrainer) -> bool:
        """Whether the interval is due. Call it in `after_train_iter`."""
        if self.unit == "second":
            clock = trainer.clock
            return clock.elapsed // self.n > clock.elapsed_before // self.n
        return self.unit == "iter" and trainer.step % self.n == 0

    def due_after_epoch(self, trainer: BaseTrainer) -> bool:
        """Whether the interval is due. Call it in `after_train_epoch`."""
        return self.unit == "epoch" and (trainer.epoch + 1) % self.n == 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Every) and (self.n, self.unit) == (other.n, other.unit)

    def __hash__(self) -> int:
        return hash((self.n, self.unit))

    def __str__(self) -> str:
        return f"{self.n} {self.unit}{'' if self.n == 1 else 's'}"

    def __repr__(self) -> str:
        return f"Every({str(self)!r})"


def _parse(text: str, default_unit: str) -> tuple[float, str]:
    match = _TEXT.fullmatch(text.lower())
    if match and any(match.groups()):
        try:
            return float(match[1] or 1), match[2] or default_unit
        except ValueError:
            pass
    raise ConfigError(f"Cannot read the interval {text!r}. {_FORMS}")


class PeriodicHook(Hook):
    """A hook that calls `on_interval` periodically in training, or never if `every` is None."""

    every: Every | None

    def __init__(
        self,
        every: int | str | Every | None,
        *,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        Hook.__init__(self, priority=priority, name=name)  # a subclass may have other bases
        try:
            self.every = None if every is None else Every(every)
        except ConfigError as error:
            raise ConfigError(f"{self.name}: {error}") from None

    def on_interval(self, trainer: BaseTrainer) -> None:
        """Called each time the interval is due."""
        raise NotImplementedError(f"{self.name} must define on_interval(self, trainer).")

    def after_train_iter(self, trainer: BaseTrainer) -> None:
        if self.every is not None and self.every.due_after_iter(trainer):
            self.on_interval(trainer)

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        if self.every is not None and self.every.due_after_epoch(trainer):
            self.on_interval(trainer)

    def get_triggered_stages(self) -> list[str]:
        unit = self.every.unit if self.every else None
        needed = {
            "after_train_iter": unit in ("iter", "second"),
            "after_train_epoch": unit == "epoch",
        }
        return [
            stage
            for stage in super().get_triggered_stages()
            if needed.get(stage, True)
            or getattr(type(self), stage) is not getattr(PeriodicHook, stage)
        ]
