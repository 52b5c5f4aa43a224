"""Learning-rate factors for `LrHook(factor=...)`, the same on every backend.

Each gives the factor for `t`, the number of updates made so far (or of epochs, with
`by="epoch"`). Where `total` is left out, it is the length of the run.
"""

import bisect
import math
from collections.abc import Callable, Sequence

from hookcore._contracts.errors import ConfigError, one_of, real_number, whole_number

__all__ = [
    "Schedule",
    "Warmup",
    "constant",
    "cosine",
    "linear",
    "polynomial",
    "step",
    "warmup_stable_decay",
]


class Schedule:
    """A learning-rate factor `curve(t, total)` that depends on the schedule's length."""

    def __init__(self, curve: Callable[[int, int], float], total: int | None = None) -> None:
        self._curve = curve
        self.total = None if total is None else whole_number("The schedule's total", total)

    def over(self, total: int | None) -> "Schedule":
        """Return this schedule with the length `total`, unless it has its own."""
        return Schedule(self._curve, self.total or total)

    def __call__(self, t: int) -> float:
        if self.total is None:
            raise ConfigError(
                "The schedule's length is unknown. Give it total=..., or give fit a limit in the "
                "schedule's unit (max_iters, or max_epochs with data that has a length)."
            )
        return self._curve(min(t, self.total), self.total)


def constant(factor: float = 1.0) -> Callable[[int], float]:
    """Keep the learning rate constant."""
    factor = real_number("factor", factor, minimum=0)
    return lambda t: factor


def linear(total: int | None = None, *, final: float = 0.0) -> Schedule:
    """Linear decay of the learning-rate factor from 1 to `final`."""
    return polynomial(total, power=1.0, final=final)


def polynomial(total: int | None = None, *, power: float = 2.0, final: float = 0.0) -> Schedule:
    """Polynomial decay from 1 to `final`, along `(1 - t / total) ** power`."""
    power, final = real_number("power", power, above=0), real_number("final", final, minimum=0)
    return Schedule(lambda t, total: final + (1 - final) * (1 - t / total) ** power, total)


def cosine(total: int | None = None, *, final: float = 0.0) -> Schedule:
    """Cosine annealing: half a cosine wave from 1 to `final`."""
    final = real_number("final", final, minimum=0)
    return Schedule(
        lambda t, total: final + (1 - final) * (1 + math.cos(math.pi * t / total)) / 2, total
    )


def step(every: int | Sequence[int], gamma: float = 0.1) -> Callable[[int], float]:
    """Step decay: multiply by `gamma` at each multiple of `every`, or at each listed milestone."""
    gamma = real_number("gamma", gamma, above=0)
    if isinstance(every, Sequence):
        milestones = sorted(whole_number("A milestone", at) for at in every)
        return lambda t: gamma ** bisect.bisect_right(milestones, t)
    period = whole_number("every", every)
    return lambda t: gamma ** (t // period)


def warmup_stable_decay(
    total: int | None = None, *, warmup: int, decay: int, final: float = 0.0
) -> Schedule:
    """Rise to 1 over `warmup`, stay there, and fall linearly to `final` over the last `decay`."""
    warmup, decay = whole_number("warmup", warmup, minimum=0), whole_number("decay", decay)
    final = real_number("final", final, minimum=0)

    def curve(t: int, total: int) -> float:
        if warmup + decay > total:
            raise ConfigError(f"warmup={warmup} and decay={decay} exceed the total of {total}.")
        if t < warmup:
            return (t + 1) / warmup
        return final + (1 - final) * min(1.0, (total - t) / decay)

    return Schedule(curve, total)


class Warmup:
    """Learning-rate warm-up. It overlaps the start of the schedule and does not delay it.

    With `a = t / length`, the learning rate in each mode is:

    - "linear": `scheduled(t) * (t + 1) / length`
    - "factor": `scheduled(t) * (factor * (1 - a) + a)`
    - "fix": `init_lr * (1 - a) + base * a`
    - "auto": `base * factor * (1 - a) + scheduled(end of warm-up) * a`

    Args:
        length: How long it lasts.
        mode: "linear", "factor", "fix" or "auto".
        factor: The starting fraction, for "factor" and "auto".
        init_lr: The starting learning rate, for "fix".
        by: The unit of `length`: "iter" or "epoch".
    """

    def __init__(
        self,
        length: int,
        mode: str = "linear",
        *,
        factor: float = 0.0,
        init_lr: float = 0.0,
        by: str = "iter",
    ) -> None:
        self.length = whole_number("The warmup", length, minimum=0)
        self.mode = one_of("The warm-up's mode", mode, ("linear", "factor", "fix", "auto"))
        self.factor = real_number("The warm-up's factor", factor, minimum=0)
        self.init_lr = real_number("The warm-up's init_lr", init_lr, minimum=0)
        self.by = one_of("The warm-up's by", by, ("iter", "epoch"))
