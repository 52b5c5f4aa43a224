"""scepter's stock hooks for checkpoints."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, ClassVar

import hookcore
from hookcore import CheckpointError, ConfigError, hooks
from hookcore.compat import _named_files
from hookcore.compat._stock import not_provided
from hookcore.compat.scepter._files import FS
from hookcore.compat.scepter._helpers import push_to_hub
from hookcore.compat.scepter._stock import Loading, StockHook, Table, every


class CheckpointHook(StockHook):
    """Writes scepter's files on PyTorch, and has hookcore save a checkpoint to resume from."""

    priority = 300
    _options: ClassVar[Table] = {
        "INTERVAL": ("int", 1),
        "SAVE_NAME_PREFIX": ("str", "ldm_step"),
        "SAVE_LAST": ("bool", False),
        "SAVE_BEST": ("bool", False),
        "SAVE_BEST_BY": ("str", ""),
        "DISABLE_SNAPSHOT": ("bool", False),
        "PUSH_TO_HUB": ("bool", False),
    }
    _ignored = ("HUB_MODEL_ID", "HUB_PRIVATE")
    last_ckpt: str | None = None
    _last_best = -math.inf

    def before_solve(self, solver: Any) -> None:
        if self.push_to_hub:
            push_to_hub()
        if solver.resume_from and not FS.exists(solver.resume_from):
            raise CheckpointError(f"There is no checkpoint at {solver.resume_from}.")
        if solver.resume_from:
            solver.load_checkpoint(_named_files.load(solver.resume_from))

    def after_iter(self, solver: Any) -> None:
        if solver.max_epochs == -1 and self._is_due(solver):
            stem = os.path.join(solver.work_dir, "checkpoints", self.save_name_prefix)
            self._save(
                solver, None if self.disable_snapshot else f"{stem}-{solver.total_iter + 1}.pth"
            )
            if self.save_last and self.last_ckpt and solver.total_iter + 1 == solver.max_steps:
                self._link(solver, f"{stem}-last")

    def after_epoch(self, solver: Any) -> None:
        if solver.epoch % self.interval and solver.epoch != solver.max_epochs:
            return
        self._save(solver, os.path.join(solver.work_dir, f"epoch-{solver.epoch:05d}.pth"))
        if self.save_best:
            key, mode = self._best_by()
            means, sign = solver.current_means(), -1 if mode == "min" else 1
            if key not in means:
                raise ConfigError(f"SAVE_BEST_BY names {key!r}, but there are only {list(means)}.")
            if sign * means[key] > self._last_best:
                self._last_best = sign * means[key]
                self._link(solver, os.path.join(solver.work_dir, "best.pth"))

    def _best_by(self) -> tuple[str, str]:
        if not (key := self.save_best_by.lstrip("+-")):
            raise ConfigError('SAVE_BEST needs SAVE_BEST_BY, such as "+accuracy" or "-loss".')
        return key, "min" if self.save_best_by.startswith("-") else "max"

    def _save(self, solver: Any, path: str | None) -> None:
        solver.native.request_checkpoint()
        if path is not None:
            _named_files.save_named(solver.native, path, lambda _: solver.save_checkpoint())
            self.last_ckpt = path

    def _link(self, solver: Any, path: str) -> None:
        if solver.native.is_main:
            _named_files.link(path, str(self.last_ckpt))

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._last_best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_best = state["best"]

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        if self.push_to_hub:
            raise not_provided("PUSH_TO_HUB", "Upload from a hook's after_checkpoint.")
        if (self.has_option("SAVE_NAME_PREFIX") or self.save_last) and loading.unit == "iter":
            loading.names = _Names(self.save_name_prefix or "ldm_step", self.save_last)
        monitor = mode = None
        if self.save_best:
            key, mode = self._best_by()
            monitor = f"val/{key}"
            for earlier in loading.earlier(hooks.CheckpointHook):
                earlier.monitor, earlier.mode = monitor, mode
        interval = every(self.interval, loading.unit)
        return loading.once(hooks.CheckpointHook(interval, None, monitor, mode))


class _Names(hookcore.Hook):
    """Links `{prefix}-{step}`, and `{prefix}-last`, to each checkpoint."""

    def __init__(self, prefix: str, last: bool) -> None:
        super().__init__(name="CheckpointNames")
        self._prefix, self._last = prefix, last

    def after_checkpoint(self, trainer: hookcore.BaseTrainer, path: Path) -> None:
        step = int(path.name.rpartition("-")[2])
        for ending in (step, *["last"] * self._last) if trainer.is_main else ():
            # A name that the store would take for one of its own checkpoints is one already.
            if (own := path.with_name(f"{self._prefix}-{ending}")) != path:
                _named_files.link(own, path)


class SafetensorsHook(StockHook):
    """Writes `safetensors/{SAVE_NAME_PREFIX}-{step}.safetensors`."""

    priority = 300
    _options: ClassVar[Table] = {"INTERVAL": ("int", 5000), "SAVE_NAME_PREFIX": ("str", "ldm_step")}

    def after_iter(self, solver: Any) -> None:
        if self._is_due(solver):
            name = f"{self.save_name_prefix}-{solver.total_iter + 1}.safetensors"
            solver.native.save_weights(os.path.join(solver.work_dir, "safetensors", name))

    def as_configured(self, loading: Loading) -> list[hookcore.Hook]:
        return loading.once(
            hooks.SafetensorsHook(every(self.interval), prefix=self.save_name_prefix)
        )
