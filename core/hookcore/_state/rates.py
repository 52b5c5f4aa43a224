"""One optimizer's learning rates: a base for each group, times the hooks' factors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from hookcore._contracts.errors import ConfigError
from hookcore._contracts.protocols import Replayable

if TYPE_CHECKING:
    from hookcore._contracts.protocols import Scheduler, Step

Factor = float | Sequence[float]


_LEFT_AT: WeakKeyDictionary[Any, list[float]] = WeakKeyDictionary()


def _left_at(optimizer: Any) -> list[float]:
    """Where `fit` has left an optimizer's rates, which a new trainer must not take for an edit."""
    try:
        return _LEFT_AT.setdefault(optimizer, [])
    except TypeError:  # a list, or an optax transformation, which has no state
        return []


class Rates:
    """The optimizer holds the products while `fit` runs, and the bases at other times."""

    def __init__(self, step: Step, count: Callable[[], int], *, only_in_step: bool = False) -> None:
        """`count` gives the run's step. With `only_in_step`, a host schedules or saves the bases,
        and the optimizer holds the products only from `begin_step` to `end_step`."""
        self._step, self._count, self.only_in_step = step, count, only_in_step
        self.used: list[float] | None = None
        """The bases at `begin_step`, until the next iteration: the host's scheduler moves on."""
        self._zero_since: int | None = None
        self._left: list[float] | None = None
        self._edited: list[float] | None = None
        self._factors: dict[str, Factor] = {}
        self._base = self._applied = self._built_with = step.get_lrs()
        self._multipliers = [1.0] * len(self._base)
        self._active = self._is_used = False
        self._schedulers: list[Replayable] = []

    def base(self) -> list[float]:
        self._notice_changes()
        return list(self._base)

    def set_base(self, rates: Factor) -> None:
        count = len(self.base())
        if not count:
            raise ConfigError(
                "The optimizer's learning rate cannot be set from outside. With optax, build it as "
                "optax.inject_hyperparams(optax.adamw)(learning_rate=...), with a number."
            )
        base = list(rates) if isinstance(rates, Sequence) else [rates] * count
        if len(base) != count:
            raise ConfigError(f"Got {len(base)} learning rates for {count} parameter groups.")
        self._base = [float(rate) for rate in base]
        self._apply()

    def set_factor(self, owner: str, factor: Factor | None) -> None:
        if self._factors.get(owner) != factor:
            self._notice_changes()
            if factor is None:
                del self._factors[owner]
            else:
                self._factors[owner] = factor
            self._apply()

    def force(self, rate: float) -> None:
        """Give the first group this rate and the others their share, and drop all factors."""
        self.forget_factors()
        own, built = self._step.lr(), self._built_with
        if not self._base and own and not self._step.has_schedule():
            self.set_factor("", rate / own)
        else:
            self.set_base([rate * (it / built[0] if built[0] else 1) for it in built])

    def lr(self) -> float | None:
        if self.used:
            return self.used[0] * self._multiplier(0)
        rate = self._step.lr()
        if self._active or rate is None or not self._base:
            return rate
        return rate * self._multiplier(0)

    def lrs(self) -> Sequence[float | None]:
        rates = self.used or self._step.lrs()
        if not self.used and (self._active or not self._base):
            return rates
        return [rate and rate * self._multiplier(at) for at, rate in enumerate(rates)]

    def begin_step(self) -> None:
        self.used = self.base()
        if self._factors:
            self._switch(True)

    def end_step(self) -> None:
        if self._active and self.only_in_step:
            self._switch(False)

    def begin_call(self) -> None:
        """A rate that the user has set since the last call outlasts the checkpoint's."""
        self._edited = None if self._left in (None, self.base()) else self.base()
        if self._left is None:
            self._built_with = self.base()
            self._is_used = self._built_with == _left_at(self._step.optimizer)

    def end_call(self) -> None:
        self._left = _left_at(self._step.optimizer)[:] = self.base()

    def updates_at_zero(self, first_step: int) -> int:
        """How many of the latest had a rate of 0, unless the optimizer was simply built so."""
        rate = self._step.lr()
        if any(self._step.get_lrs()) or rate != 0:
            self._zero_since = None
        elif self._factors or any(self._built_with) or self._step.has_schedule():
            self._zero_since = self._count() if self._zero_since is None else self._zero_since
            return self._count() - max(self._zero_since, first_step)
        return 0

    def forget_factors(self) -> None:
        self._notice_changes()
        self._factors.clear()
        self.used = None
        self._apply()

    @contextmanager
    def active(self, active: bool = True) -> Iterator[None]:
        """Have the optimizer hold the products inside, or with False the bases."""
        before = self._active
        self._switch(active)
        try:
            yield
        finally:
            self._switch(before)

    def _switch(self, active: bool) -> None:
        self._notice_changes()
        self._active = active
        self._apply()

    def _multiplier(self, group: int) -> float:
        product = 1.0
        for _, factor in sorted(self._factors.items()):  # a fixed order, for equal rounding
            if isinstance(factor, float):
                product *= factor
            elif group < len(factor):
                product *= factor[group]
        return product

    def _apply(self) -> None:
        if not self._base:
            self._step.scale_updates(self._multiplier(0) if self._factors else None)
            return
        groups = range(len(self._base))
        self._multipliers = [self._multiplier(at) if self._active else 1.0 for at in groups]
        rates = [base * by for base, by in zip(self._base, self._multipliers, strict=True)]
        self._step.scale_other_updates(self._multipliers[0])
        if any(rates):
            self._zero_since = None
        elif self._zero_since is None:
            self._zero_since = self._count()
        if rates != self._applied:
            self._step.set_lrs(rates)
            self._applied = self._step.get_lrs()

    def _notice_changes(self) -> None:
        """Keep a rate that someone has written straight into the optimizer."""
        rates = self._step.get_lrs()
        if rates != self._applied:
            known = list(zip(self._applied, self._base, self._multipliers, strict=True))
            self._base = [
                base if rate == applied else rate / (multiplier or 1.0)
                for rate, (applied, base, multiplier) in zip(rates, known, strict=False)
            ] + rates[len(known) :]
            self._multipliers = (self._multipliers + [1.0] * len(rates))[: len(rates)]
            self._applied = rates

    def follow(self, scheduler: object) -> None:
        """Have a resume heed the settings of `scheduler`, if it tells them."""
        if isinstance(scheduler, Replayable) and scheduler not in self._schedulers:
            self._schedulers.append(scheduler)

    def has_scheduler(self) -> bool:
        return bool(self._schedulers)

    def schedule(self) -> dict[str, Any]:
        """The settings of this optimizer's schedulers."""
        return {
            f"{name} {at + 1}" if at else name: it
            for at, scheduler in enumerate(self._schedulers)
            for name, it in scheduler.settings().items()
        }

    def state(self) -> dict[str, Any]:
        return {
            "base": self.base(),
            "factors": dict(self._factors),
            "built with": self._built_with,
            "schedule": self.schedule(),
            **({"used": self.used} if self.only_in_step else {}),
        }

    def load(self, state: dict[str, Any], owners: Collection[str]) -> None:
        """Restore the progress in `state`, onto the rates and schedules that the script has."""
        self._factors = {name: it for name, it in state["factors"].items() if name in owners}
        if self.only_in_step:
            self.used = state.get("used")
            return
        self._applied = self._step.get_lrs()
        self._base = state["base"] if len(state["base"]) == len(self._applied) else self._applied
        before, now = state["built with"], self._built_with
        # An optimizer that has been used already starts at a rate that training has given it.
        is_same = any(all(map(math.isclose, it, now)) for it in (before, state["base"]))
        if self._is_used or is_same:
            self._built_with = now = before
        schedule, saved = self.schedule(), state.get("schedule", {})
        is_changed = any(schedule.get(name, it) != it for name, it in saved.items())
        if saved and not (schedule or self._is_used) and len(now) == len(self._base):
            self._base = now  # the script has dropped its scheduler
        elif self._base and (is_changed or now != before):
            self._base = self._replayed() or _scaled(self._base, before, now)
        self._base, self._edited, self._zero_since = self._edited or self._base, None, None
        self._apply()

    def _replayed(self) -> list[float] | None:
        """The rates that the script's schedulers give at the saved count, if hookcore steps any."""
        stepped = [it for it in self._schedulers if it.can_replay()]
        if self._is_used or not stepped or len(self._built_with) != len(self._base):
            return None
        self._step.set_lrs(list(self._built_with))
        for scheduler in stepped:
            scheduler.replay()
        self._applied = self._step.get_lrs()
        return list(self._applied)


def _scaled(rates: list[float], before: list[float], now: list[float]) -> list[float]:
    """What training would have made of the rates `now`, if it has made `rates` of `before`."""
    scaled = [
        rate if old == new else new if rate == old or not old else rate * new / old
        for rate, old, new in zip(rates, before, now, strict=False)
    ]
    return scaled + rates[len(scaled) :]


class NativeScheduler:
    """A framework's scheduler that works on the base rates, unaware of any factor."""

    def __init__(self, scheduler: Scheduler, rates: Rates) -> None:
        self._scheduler, self._rates = scheduler, rates
        rates.follow(scheduler)

    def step(self) -> None:
        with self._rates.active(False):
            self._scheduler.step()

    def state_dict(self) -> Any:
        with self._rates.active(False):
            return self._scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        with self._rates.active(False):
            self._scheduler.load_state_dict(state)
