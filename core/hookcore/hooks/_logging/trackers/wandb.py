from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every
from hookcore.checks import one_of, without_secrets
from hookcore.hooks._logging.logger import Row, place
from hookcore.hooks._logging.trackers.tracker import (
    TrackerHook,
    mapping,
    random_state_kept,
    safe_name,
)
from hookcore.hooks._logging.trackers.wandb_files import history_row, offline_records
from hookcore.tools import missing_framework

# W&B's own fields start with an underscore, and it reads a star as a pattern.
_REJECTED = r"^_|[*\x00-\x1f\ud800-\udfff]"
_LONGEST_NAME = 250
_SET_BY_THE_HOOK = ("id", "resume", "resume_from", "fork_from", "reinit")


class WandbHook(TrackerHook):
    """Logs metrics to Weights & Biases. A resumed run continues the same W&B run.

    Args:
        every: How often to report training metrics. Evaluations are always reported.
        project: The W&B project. It defaults to W&B's own setting.
        run_name: The name shown for the run; by default that of the `work_dir`.
        config: Hyperparameters to record, beside the trainer's `config`.
        mode: "online", "offline" or "disabled". It defaults to W&B's own setting.
        log_dir: Where W&B makes its folder `wandb`; by default the `work_dir`.
        options: Further arguments of `wandb.init`, such as `entity`, `group` and `tags`.

    Example:
        ```python
        hook = WandbHook(project="baselines", mode="offline")
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    def __init__(
        self,
        every: int | str | Every | None = 50,
        *,
        project: str | None = None,
        run_name: str | None = None,
        config: Mapping[str, Any] | None = None,
        mode: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        if mode is not None:
            one_of(f"{self.name}'s mode", mode, ("online", "offline", "disabled"))
        self.project, self.run_name, self.mode = project, run_name, mode
        self.config = mapping(f"{self.name}'s config", config)
        self.log_dir = place(f"{self.name}'s log_dir", log_dir)
        self.options = mapping(f"{self.name}'s options", options)
        if taken := [it for it in _SET_BY_THE_HOOK if it in self.options]:
            raise ConfigError(
                f"{self.name} chooses the run to continue, so remove {taken[0]!r} from its options."
            )
        self._run: Any = None
        self._is_borrowed = False

    def after_init(self, trainer: BaseTrainer) -> None:
        super().after_init(trainer)
        if not trainer.is_main:
            return
        try:
            with random_state_kept():
                import wandb  # noqa: F401
        except ModuleNotFoundError as error:
            raise missing_framework("wandb", error) from error
        self._has_place = bool(trainer.work_dir or self.log_dir or self.project)
        self._lacks = None if self._has_place else "project"

    def _connect(self, trainer: BaseTrainer, run_id: str | None) -> str:
        import wandb

        arguments = {
            "project": self.project,
            "name": self.run_name or (trainer.work_dir and trainer.work_dir.name),
            "config": {**(trainer.config or {}), **self.config},
            "mode": self.mode,
            "dir": self.log_dir or trainer.work_dir,
            **self.options,
        }
        arguments["config"] = without_secrets(arguments["config"])
        # A sweep's agent sets the run's id for the whole trial, so there can be no second run.
        self._is_borrowed = "WANDB_SWEEP_ID" in os.environ and wandb.run is not None
        if self._is_borrowed:
            self._run = wandb.run
            self._run.config.setdefaults(arguments["config"])
        else:  # a run of its own, so that one which the program has opened is left alone
            self._run = wandb.init(
                **arguments, id=run_id, resume=run_id and "allow", reinit="create_new"
            )
        if self._run.id != run_id:
            self._record.update({"last steps": {}, "rolled back": [], "held when opened": None})
        self._run.define_metric("*", step_metric="step")
        self._forget_what_a_kill_lost()
        return str(self._run.id)

    def _forget_what_a_kill_lost(self) -> None:
        """W&B buffers rows, so after a kill it may hold fewer than it was sent."""
        sent, held = self._record["last steps"], self._record.get("held when opened")
        if held is not None:
            records = offline_records(Path(self._run.dir).parents[1], self._run.id)
            on_disk = max((history_row(it).get("step", -1) for it in records), default=-1)
            held = max(held, on_disk, self._run.step - 1)
            sent.update({name: min(step, held) for name, step in sent.items()})
        self._record["held when opened"] = max(sent.values(), default=-1)

    def _acceptable(self, name: str) -> str:
        acceptable = safe_name(name, _REJECTED, _LONGEST_NAME)
        return f"metric{acceptable}" if acceptable.startswith("_") else acceptable

    def _send(self, step: int, row: Row) -> None:
        # W&B's own counter cannot return to a step, as an evaluation after a resume may need
        # to. Charts use our "step", and the counter follows it where it can.
        self._run.log({"step": step, **row}, step=max(step, self._run.step), commit=True)

    def _note(self, name: str, text: str) -> None:
        self._run.summary[name] = text

    def _disconnect(self, outcome: str) -> None:
        if not self._is_borrowed:
            self._run.finish(exit_code=0 if outcome == "finished" else 1)
        self._record["held when opened"] = None  # all has arrived
