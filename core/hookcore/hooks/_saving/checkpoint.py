from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from hookcore import (
    BaseTrainer,
    CheckpointPolicy,
    ConfigError,
    Every,
    MonitorHook,
    PeriodicHook,
    Priority,
)
from hookcore.checks import nowhere_to_write, real_number, whole_number

_USUAL = CheckpointPolicy()


class CheckpointHook(PeriodicHook, MonitorHook):
    """Saves checkpoints at an interval, and keeps the newest and the best. A run that ends normally
    always saves one.

    Args:
        every: How often to save. None saves only at the end and on a signal.
        keep: How many of the newest checkpoints to keep; None keeps all. If it is not given, a
            resumed run keeps as many as it did before.
        monitor: A metric by which the best checkpoints are kept too. A step whose value is among
            the best is saved even if no checkpoint is due.
        mode: "min" or "max": whether a lower or a higher value is better.
        keep_best: How many of the best checkpoints to keep.
        background: Save asynchronously: take a snapshot, and write it on another thread.
        remote: An fsspec URL, such as an S3 bucket's, to which finished checkpoints are mirrored.
        storage_options: Options for the remote's file system, such as an endpoint.
        remote_timeout: When the run ends, stop waiting for uploads after this many seconds
            without progress.
        save_frozen: False stores only a checksum of each parameter that has never been
            trainable. The checkpoint then loads only onto the same base model.
        strict: Raise an error as soon as the monitored metric is missing when it is expected.

    Example:
        ```python
        hook = CheckpointHook(every=500, keep=2, monitor="val/loss", mode="min")
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        print(trainer.best_checkpoint)
        ```
    """

    priority = Priority.VERY_LOW
    owns = "the checkpoints"
    is_default = False
    """Whether the trainer has added it by itself."""

    def __init__(
        self,
        every: int | str | Every | None = "1 epoch",
        keep: int | None = _USUAL.keep,
        monitor: str | None = None,
        mode: str | None = None,
        keep_best: int = _USUAL.keep_best,
        background: bool = True,
        remote: str | os.PathLike[str] | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
        remote_timeout: float = 120.0,
        save_frozen: bool = True,
        strict: bool = True,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        PeriodicHook.__init__(self, every, priority=priority, name=name)
        MonitorHook.__init__(self, monitor, mode, strict=strict)
        self.keep, self.keep_best = keep, keep_best  # the defaults are known by their type
        if keep is not None and keep is not _USUAL.keep:
            self.keep = whole_number(f"{self.name}'s keep", keep)
        if keep_best is not _USUAL.keep_best:
            self.keep_best = whole_number(f"{self.name}'s keep_best", keep_best, minimum=0)
        if remote is not None and not (isinstance(remote, str | os.PathLike) and remote):
            raise ConfigError(f"{self.name}'s remote must be a URL, such as 's3://bucket/run'.")
        self.remote = None if remote is None else os.fspath(remote)
        if self.remote and "://" not in self.remote and "::" not in self.remote:
            self.remote = str(Path(self.remote).expanduser().absolute())  # the script may chdir
        self.background, self.storage_options = background, storage_options
        self.remote_timeout = real_number(f"{self.name}'s remote_timeout", remote_timeout, above=0)
        self.save_frozen = bool(save_frozen)
        self._kept_scores: list[float] = []
        self._places = int(self.keep_best)
        """`keep_best`, or if that was not given, the resumed run's."""

    def after_init(self, trainer: BaseTrainer) -> None:
        names = (it for it in CheckpointPolicy._fields if it != "rolls_back")
        trainer.configure_checkpoints(CheckpointPolicy(**{it: getattr(self, it) for it in names}))

    def before_run(self, trainer: BaseTrainer) -> None:
        super().before_run(trainer)
        if trainer.task == "fit":
            has_a_place = trainer.work_dir is not None or trainer.host_owns("checkpoints")
            if not (has_a_place or self.is_default):
                raise nowhere_to_write(self.name)
            self._kept_scores, self._places = [], int(self.keep_best)

    def after_resume(self, trainer: BaseTrainer) -> None:
        if not self._kept_scores:
            return
        if trainer.broadcast(trainer.resume_step not in trainer.checkpoint_steps()):
            self._kept_scores = []  # they are those of another folder's checkpoints

    def after_train_epoch(self, trainer: BaseTrainer) -> None:
        PeriodicHook.after_train_epoch(self, trainer)
        MonitorHook.after_train_epoch(self, trainer)

    def on_interval(self, trainer: BaseTrainer) -> None:
        trainer.request_checkpoint()

    def on_value(self, trainer: BaseTrainer, value: float, improved: bool) -> None:
        trainer.score_checkpoint(str(self.monitor), str(self.mode), value)
        scores = self._kept_scores
        to_beat = scores[-1] if scores and len(scores) >= self._places else None
        if self._places and self.is_better(value, to_beat):
            ranked = sorted([*scores, value], reverse=self.mode == "max")
            self._kept_scores = ranked[: self._places]
            trainer.request_checkpoint()

    def state_dict(self) -> dict[str, Any]:
        own = {"kept scores": list(self._kept_scores), "keep best": self._places}
        return {**super().state_dict(), **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.keep_best is _USUAL.keep_best:
            self._places = state.get("keep best", self._places)
        scores = state["kept scores"] if self.follows_the_same(state) else []
        self._kept_scores = list(scores[: self._places])
