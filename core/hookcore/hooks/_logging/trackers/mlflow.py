from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hookcore import BaseTrainer, ConfigError, Every
from hookcore.checks import flattened, warn, without_secrets
from hookcore.hooks._logging.logger import Row
from hookcore.hooks._logging.trackers.tracker import (
    TrackerHook,
    mapping,
    random_state_kept,
    safe_name,
)
from hookcore.tools import missing_framework

# Other characters than these, and whatever would not survive as a relative path.
_REJECTED = r"[^\w./ -]|^/|/\Z|(?<=/)/|^\.(?=\.)|(?<![^/])\.(?=\.?(?:/|\Z))"
_LONGEST_NAME = 250
_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


class MlflowHook(TrackerHook):
    """Logs metrics to MLflow. A resumed run continues the same MLflow run.

    Args:
        every: How often to report training metrics. Evaluations are always reported.
        tracking_uri: The server or database. It defaults to the one that MLflow is configured with,
            or else to `work_dir/mlflow.db`.
        experiment: The experiment's name. It defaults to the one chosen with
            `mlflow.set_experiment` or MLflow's environment variables, or else to "Default".
        run_name: The name shown for the run; by default that of the `work_dir`.
        params: Hyperparameters to record when the run is created, beside the trainer's `config`.
        tags: Tags to set when the run is created.

    Example:
        ```python
        hook = MlflowHook(experiment="baselines", params={"batch_size": 32})
        trainer = Trainer(model, optimizer, loss_fn, hooks=[hook], work_dir="runs/a")
        trainer.fit(train_loader, val_loader, max_epochs=3)
        ```
    """

    def __init__(
        self,
        every: int | str | Every | None = 50,
        *,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        priority: float | str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(every, priority=priority, name=name)
        self.tracking_uri, self.experiment, self.run_name = tracking_uri, experiment, run_name
        self.params = without_secrets(mapping(f"{self.name}'s params", params))
        self.tags = without_secrets(mapping(f"{self.name}'s tags", tags))
        self._client: Any = None
        self._uri: str | None = None

    def after_init(self, trainer: BaseTrainer) -> None:
        super().after_init(trainer)
        if not trainer.is_main:
            return
        try:
            with random_state_kept():
                import mlflow

                self._uri = self.tracking_uri
                if self._uri is None and mlflow.is_tracking_uri_set():
                    self._uri = mlflow.get_tracking_uri()
                if self._uri is None and trainer.work_dir is not None:
                    self._uri = _database_in(trainer.work_dir)
        except ModuleNotFoundError as error:
            raise missing_framework("mlflow", error) from error
        self._has_place = self._uri is not None
        self._lacks = None if self._has_place else "tracking_uri"

    def _connect(self, trainer: BaseTrainer, run_id: str | None) -> str:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        try:
            self._client = MlflowClient(self._uri)
            run = None if run_id is None else self._existing(run_id)
            if run is None:
                self._record.update({"last steps": {}, "rolled back": []})
                return self._create(trainer)
            self._client.update_run(run_id, status="RUNNING")
            for name, value in flattened(trainer.config or {}).items():  # parameters are final
                key = self._acceptable(name)
                if name not in self.params and run.data.params.get(key) != str(value):
                    self._client.set_tag(run_id, f"now {key}"[:_LONGEST_NAME], str(value))
        except MlflowException as error:
            raise ConfigError(
                f"{self.name} cannot start its run. Check tracking_uri and experiment: "
                + without_secrets(str(error))
            ) from None
        # The tracker knows best: a kill may have come between sending and recording.
        self._record["last steps"] = {it.key: it.step for it in run.data.to_proto().metrics}
        return str(run_id)

    def _existing(self, run_id: str) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id)
            if run.info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        warn(f"MLflow no longer has the run {run_id}, so {self.name} starts a new one.")
        return None

    def _create(self, trainer: BaseTrainer) -> str:
        from mlflow.entities import Param

        run = self._client.create_run(
            self._experiment_id(),
            tags={self._acceptable(name): str(it) for name, it in self.tags.items()},
            run_name=self.run_name or (trainer.work_dir and trainer.work_dir.name),
        )
        given = flattened(trainer.config or {}) | self.params
        params = [Param(self._acceptable(name), str(it)) for name, it in given.items()]
        self._client.log_batch(run.info.run_id, params=params, synchronous=True)
        return str(run.info.run_id)

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        # `mlflow.set_experiment` sets this, which then counts before a name from the shell.
        if self.experiment is None and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return str(self._client.get_experiment(chosen).experiment_id)
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        if self._client.get_experiment_by_name(name) is None:
            try:
                self._client.create_experiment(name)
            except MlflowException as error:  # another run of a sweep may have been quicker
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return str(self._client.get_experiment_by_name(name).experiment_id)

    def _acceptable(self, name: str) -> str:
        return safe_name(name, _REJECTED, _LONGEST_NAME)

    def _send(self, step: int, row: Row) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        metrics = [Metric(name, float(value), now, step) for name, value in row.items()]
        self._client.log_batch(self.run_id, metrics=metrics, synchronous=True)

    def _note(self, name: str, text: str) -> None:
        self._client.set_tag(self.run_id, name, text, synchronous=True)

    def _disconnect(self, outcome: str) -> None:
        self._client.set_terminated(self.run_id, _STATUS[outcome])


def _database_in(folder: Path) -> str:
    import alembic  # noqa: F401  # MLflow would miss it only when training starts
    from sqlalchemy import URL

    return URL.create("sqlite", database=(folder / "mlflow.db").as_posix()).render_as_string()
