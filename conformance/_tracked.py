"""Running trackers offline, and reading back what they hold."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from hookcore import UnsupportedError
from hookcore.conformance._expect import equal
from hookcore.hooks._logging.trackers.wandb_files import history_row, offline_records

Points = Callable[[str], list[tuple[int, float]]]
"""Gives the steps and the values of a metric."""

QUIET_WANDB = {
    "settings": {
        "console": "off",
        "disable_git": True,
        "silent": True,
        "x_disable_machine_info": True,
        "x_disable_meta": True,
        "x_disable_stats": True,
    }
}


def needs(*modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise UnsupportedError(f"{module} is not installed.")


@contextmanager
def offline_trackers(folder: Path) -> Iterator[None]:
    """Keep both clients from any server, whatever this machine has them set up to use."""
    kept = {
        name: it for name, it in os.environ.items() if not name.startswith(("MLFLOW_", "WANDB_"))
    }
    offline = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
        **{f"WANDB_{it}_DIR": str(folder / "home") for it in ("CACHE", "CONFIG", "DATA")},
    }
    with patch.dict(os.environ, kept | offline, clear=True):
        try:
            yield
        finally:
            if wandb := sys.modules.get("wandb"):
                wandb.teardown()  # ends its helper process


def tensorboard_reader(log_dir: Path) -> Any:
    from tensorboard.backend.event_processing import event_accumulator

    everything = event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    return event_accumulator.EventAccumulator(str(log_dir), everything).Reload()


def tensorboard_points(log_dir: Path) -> Points:
    reader = tensorboard_reader(log_dir)
    return lambda name: [(it.step, it.value) for it in reader.Scalars(name)]


def visualdl_points(log_dir: Path) -> Points:
    from visualdl import LogReader

    [path] = log_dir.rglob("*vdlrecords*")  # VisualDL would show only one
    reader = LogReader(file_path=str(path))
    return lambda name: [(it.id, it.value) for it in reader.get_data("scalar", name)]


def mlflow_points(work_dir: Path) -> Points:
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{(work_dir / 'mlflow.db').as_posix()}")
    runs = client.search_runs(["0"])
    equal([run.info.status for run in runs], ["FINISHED"], "the tracked runs")
    return lambda name: sorted(
        (it.step, it.value) for it in client.get_metric_history(runs[0].info.run_id, name)
    )


def wandb_records(work_dir: Path) -> list[Any]:
    return list(offline_records(work_dir / "wandb"))


def wandb_points(work_dir: Path) -> Points:
    records = wandb_records(work_dir)
    equal(len({it.run.run_id for it in records if it.HasField("run")}), 1, "the number of runs")
    history = [history_row(record) for record in records]
    return lambda name: sorted((row["step"], row[name]) for row in history if name in row)
