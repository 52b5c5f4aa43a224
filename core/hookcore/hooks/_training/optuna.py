from __future__ import annotations

import hashlib
import warnings
from contextlib import suppress
from typing import Any

from hookcore import BaseTrainer, CheckpointError, ConfigError, MonitorHook, UnsupportedError
from hookcore.tools import missing_framework


class OptunaHook(MonitorHook):
    """Reports a metric to an Optuna trial, and stops the run if the trial is pruned.

    All ranks stop at the same step, as in early stopping, and then `optuna.TrialPruned` is raised.
    Values are reported as steps 0, 1, 2, ..., so that trials with different batch sizes can be
    compared.

    Args:
        trial: The trial that Optuna has passed to the objective. Only rank 0 needs it; other ranks
            may pass None.
        monitor: The metric, such as "val/loss". The study says which direction is better.
        strict: Raise an error as soon as the metric is missing when it is expected.

    Example:
        ```python
        import optuna

        def objective(trial):
            model, optimizer = build(lr=trial.suggest_float("lr", 1e-4, 1e-1, log=True))
            hook = OptunaHook(trial, "val/loss")
            trainer = Trainer(model, optimizer, loss_fn, hooks=[hook])
            return trainer.fit(train_loader, val_loader, max_epochs=3)["val/loss"][-1]

        optuna.create_study(direction="minimize").optimize(objective, n_trials=3)
        ```
    """

    same_on_all_ranks = True

    def __init__(
        self,
        trial: Any,
        monitor: str,
        *,
        strict: bool = True,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(monitor, "min", strict=strict, priority=priority, name=name)
        try:
            import optuna
        except ModuleNotFoundError as error:
            raise missing_framework("optuna", error) from error
        if trial is not None and not all(hasattr(trial, it) for it in ("report", "should_prune")):
            raise ConfigError(f"{self.name} needs Optuna's trial, not {trial!r:.200}.")
        self.trial, self._pruned_error = trial, optuna.TrialPruned
        self.values: list[float] = []
        """Those that have been reported."""
        self._pruned: str | None = None
        self._keys, self._saved_key = [""], ""
        self._has_ended = False

    def after_init(self, trainer: BaseTrainer) -> None:
        study = getattr(self.trial, "study", None)
        directions = [it.name for it in study.directions] if study else ["MINIMIZE"]
        has_trial, directions = trainer.broadcast((self.trial is not None, directions))
        if not has_trial:
            raise ConfigError(f"{self.name} needs Optuna's trial on rank 0, and has None.")
        if directions[1:]:
            raise ConfigError(
                f"Optuna cannot prune a study with several objectives. Leave out {self.name}."
            )
        self.mode = "max" if directions == ["MAXIMIZE"] else "min"

    def before_run(self, trainer: BaseTrainer) -> None:
        super().before_run(trainer)
        self._has_ended = False
        if trainer.task == "fit":
            self.values, self._pruned = [], None
            keys = _keys_of(self.trial) if self._asks_here(trainer) else []
            self._keys = trainer.broadcast(keys)
            self._saved_key = self._keys[-1]

    def after_resume(self, trainer: BaseTrainer) -> None:
        if self._saved_key not in self._keys:
            if not _has_come_from_elsewhere(trainer):
                raise CheckpointError(
                    f"The run in this folder is another trial's, at step {trainer.step}, and this "
                    "trial would resume from it. Give each trial a folder of its own, as in "
                    'work_dir=f"runs/trial-{trial.number}".'
                )
            self.values, self._pruned, self.best, self.wait = [], None, None, 0
        for step, value in enumerate(self.values):  # Optuna repeats a failed trial as a new one
            self._report(trainer, value, step)
        if self._pruned is not None:
            trainer.request_stop(self._pruned)

    def on_value(self, trainer: BaseTrainer, value: float, improved: bool) -> None:
        if trainer.is_trial or self._pruned is not None or trainer.rollback_before is not None:
            return
        self.values.append(value)
        self._report(trainer, value, len(self.values) - 1)
        if trainer.broadcast(self._asks_here(trainer) and bool(self.trial.should_prune())):
            self._pruned = f"{self.name}: pruned at step {trainer.step} ({self.monitor}: {value:g})"
            trainer.request_stop(self._pruned)

    def after_run(self, trainer: BaseTrainer) -> None:
        super().after_run(trainer)
        self._has_ended = trainer.task == "fit" and not trainer.is_trial

    def on_error(self, trainer: BaseTrainer, error: BaseException) -> None:
        self._has_ended = False

    def teardown(self, trainer: BaseTrainer) -> None:
        # Only now, so that every hook has seen a normal end, and the ranks can go on together.
        has_ended, self._has_ended = self._has_ended, False
        if has_ended and self._pruned is not None:
            raise self._pruned_error(self._pruned)

    def _asks_here(self, trainer: BaseTrainer) -> bool:
        """The methods of Optuna's trial for several processes must be called on all of them."""
        return trainer.is_main or type(self.trial).__name__ == "TorchDistributedTrial"

    def _report(self, trainer: BaseTrainer, value: float, step: int) -> None:
        if self._asks_here(trainer) and not trainer.is_trial:
            with warnings.catch_warnings():  # a resumed run repeats some
                warnings.filterwarnings("ignore", ".*is already reported")
                self.trial.report(value, step)

    def state_dict(self) -> dict[str, Any]:
        own = {"trial": self._keys[-1], "values": list(self.values), "pruned": self._pruned}
        return {**super().state_dict(), **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._saved_key, self._pruned = state["trial"], state["pruned"]
        self.values = list(state["values"])


def _keys_of(trial: Any) -> list[str]:
    """Trials with the same parameters are one experiment. They may hold secrets, hence a digest.

    The last is the trial's key now. It had the others before it suggested further parameters.
    """
    study = getattr(getattr(trial, "study", None), "study_name", None)
    params, bare = (
        list(getattr(trial, "params", {}).items()),
        (study, getattr(trial, "number", None)),
    )
    facts = (sorted(params[:count]) or bare for count in range(len(params) + 1))
    return [hashlib.sha256(ascii(it).encode()).hexdigest()[:16] for it in facts]


def _has_come_from_elsewhere(trainer: BaseTrainer) -> bool:
    """Whether the script has chosen another run's checkpoint to start from."""
    with suppress(UnsupportedError):  # a host does not say where its checkpoints are
        return trainer.broadcast(trainer.resume_step not in trainer.checkpoint_steps())
    return False
