"""Hooks' factors on a learning rate that a host's scheduler owns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from hookcore import ConfigError, UnsupportedError

Factor = float | list[float]


class HostedRates:
    """The optimizers hold the host's own rates, except during a step. So no scheduler overwrites
    or compounds a factor, and none is in the host's checkpoint."""

    def __init__(self, optimizers: Sequence[Any], is_scheduled: Callable[[], bool]) -> None:
        self._optimizers, self._is_scheduled = optimizers, is_scheduled
        self.factors: dict[str, Factor] = {}
        self.used: list[float] | None = None
        """The base rates of the latest update, until the next iteration begins."""
        self._held: list[tuple[dict[str, Any], Any]] = []

    def _groups(self) -> list[dict[str, Any]]:
        return [group for it in self._optimizers for group in it.param_groups]

    def base(self) -> list[float]:
        """Empty for an optimizer that chooses its own step size."""
        rates = [it for _, it in self._held] or [it.get("lr") for it in self._groups()]
        return [] if None in rates else list(map(float, rates))

    def set_base(self, rates: float | Sequence[float]) -> None:
        now = self.base()
        wanted = list(map(float, rates)) if isinstance(rates, Sequence) else [rates] * len(now)
        if not now or len(wanted) != len(now):
            raise ConfigError(f"Got {len(wanted)} learning rates for {len(now)} that can be set.")
        if wanted != now and self._is_scheduled():
            raise UnsupportedError(
                "The host's scheduler owns the base learning rate, and would overwrite another. "
                "Use a factor, as in LrHook(factor=...) or trainer.set_lr_factor."
            )
        self.restore()
        for group, rate in zip(self._groups(), wanted, strict=True):
            _set(group, rate)

    def set_factor(self, owner: str, factor: Factor | None) -> None:
        if factor is None:
            self.factors.pop(owner, None)
        elif factor != 1 and not self.base():
            raise ConfigError("The optimizer has no learning rate for a factor to multiply.")
        else:
            self.factors[owner] = factor

    def keep_only(self, owners: Collection[str]) -> None:
        self.factors = {name: it for name, it in self.factors.items() if name in owners}

    def lrs(self) -> list[float]:
        base = self.used if self.used and None not in self.used else self.base()
        return [float(rate) * self._multiplier(at) for at, rate in enumerate(base)]

    def _multiplier(self, group: int) -> float:
        product = 1.0
        for _, factor in sorted(self.factors.items()):  # a fixed order, for equal rounding
            product *= (factor[group:] or [1.0])[0] if isinstance(factor, list) else factor
        return product

    def apply(self) -> None:
        """Just before the optimizer's step."""
        if self._held:
            self.restore()
        base = self.used = self.base()
        if self.factors and base:
            self._held = list(zip(self._groups(), base, strict=True))
            for at, (group, rate) in enumerate(self._held):
                _set(group, rate * self._multiplier(at))

    def restore(self) -> None:
        for group, rate in self._held:
            _set(group, rate)
        self._held = []

    def state_dict(self) -> dict[str, Any]:
        used = float(self.used[0]) if self.used and self.used[0] is not None else None
        return {"factors": dict(self.factors), "used": used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.factors, self.used = dict(state["factors"]), [state["used"]]


def _set(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
