"""The scheduler as cpu's hooks step it."""

from __future__ import annotations

from typing import Any

from hookcore import ConfigError
from hookcore.compat._schedulers import is_plateau, rates_of, set_rates
from hookcore.schedules import Warmup


class LRWarmupScheduler:
    """A native scheduler with cpu's warm-up, for `LrHook(scheduler=..., by="manual")`.

    A warm-up needs PyTorch. Other attributes are those of `torch_scheduler`.
    """

    def __init__(
        self,
        torch_scheduler: Any,
        by_epoch: bool = True,
        epoch_len: int | None = None,
        warmup_t: int = 0,
        warmup_by_epoch: bool = False,
        warmup_mode: str = "fix",
        warmup_init_lr: float | None = None,
        warmup_factor: float | None = None,
    ) -> None:
        self.torch_scheduler, self.by_epoch, self.epoch_len = torch_scheduler, by_epoch, epoch_len
        self.warmup_t, self.warmup_by_epoch = warmup_t, warmup_by_epoch
        self._is_plateau = is_plateau(torch_scheduler)
        self._done = {"iters": 0, "epochs": 0}
        if not by_epoch and (warmup_by_epoch or self._is_plateau):
            raise ConfigError("A warm-up by epoch, and a plateau scheduler, need by_epoch=True.")
        if not warmup_t:
            return
        if by_epoch and not warmup_by_epoch and not epoch_len:
            raise ConfigError("A warm-up by iteration with by_epoch=True needs epoch_len.")
        start = warmup_init_lr if warmup_mode == "fix" else warmup_factor
        if start is None or warmup_mode not in ("fix", "factor", "auto"):
            raise ConfigError(
                'warmup_mode must be "fix" with warmup_init_lr, or "factor" or "auto" with '
                "warmup_factor."
            )
        self._warmup = Warmup(warmup_t, warmup_mode, factor=start, init_lr=start)
        self._stride = epoch_len if by_epoch and not warmup_by_epoch and epoch_len else 1
        # The warm-up overlaps the schedule, which is therefore run to its end at once.
        self._scheduled = [rates_of(torch_scheduler.optimizer)]
        for _ in range(warmup_t // self._stride):
            if not self._is_plateau:
                torch_scheduler.step()
            self._scheduled.append(rates_of(torch_scheduler.optimizer))
        self._warm_up(0)

    def _warm_up(self, t: int) -> None:
        warmup, (base, *_, end) = self._warmup, [self._scheduled[0], *self._scheduled]
        if warmup.mode == "factor":
            base = end = self._scheduled[t // self._stride]
        elif warmup.mode == "fix" and t < warmup.length:
            end = base
        a = t / warmup.length
        starts = [warmup.init_lr if warmup.mode == "fix" else it * warmup.factor for it in base]
        rates = [start * (1 - a) + it * a for start, it in zip(starts, end, strict=True)]
        set_rates(self.torch_scheduler.optimizer, rates)

    def iter_update(self) -> None:
        self._done["iters"] += 1
        if not self.warmup_by_epoch and self._done["iters"] <= self.warmup_t:
            self._warm_up(self._done["iters"])
        elif not self.by_epoch:
            self.torch_scheduler.step()

    def epoch_update(self, metric: float | None = None) -> None:
        self._done["epochs"] += 1
        done = self._done["epochs" if self.warmup_by_epoch else "iters"]
        if self.warmup_t and done <= self.warmup_t:
            if self.warmup_by_epoch:
                self._warm_up(done)
        elif self.by_epoch:
            self.torch_scheduler.step(*[metric] * self._is_plateau)

    def state_dict(self) -> dict[str, Any]:
        return {**self._done, "torch_scheduler": self.torch_scheduler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._done = {name: state_dict[name] for name in self._done}
        self.torch_scheduler.load_state_dict(state_dict["torch_scheduler"])

    def __getattr__(self, name: str) -> Any:
        if name == "torch_scheduler":  # asked by copy, before there is one
            raise AttributeError(name)
        return getattr(self.torch_scheduler, name)
