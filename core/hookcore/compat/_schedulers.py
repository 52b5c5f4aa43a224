"""What the dialects' own schedulers share."""

from typing import Any


def rates_of(optimizer: Any) -> list[float]:
    return [group["lr"] for group in optimizer.param_groups]


def set_rates(optimizer: Any, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate


def is_plateau(scheduler: Any) -> bool:
    return any("Plateau" in it.__name__ for it in type(scheduler).__mro__)
