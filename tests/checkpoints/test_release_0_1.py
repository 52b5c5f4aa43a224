"""The runs that release 0.1 left on disk resume for ever, with their data, hooks and logs."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from hookcore import hooks

RELEASE = Path(__file__).with_name("release_0_1")
MADE = runpy.run_path(str(RELEASE / "make.py"))


def resumed(name, tmp_path):
    return MADE["finish"](name, shutil.copytree(RELEASE / name / "run", tmp_path / "run"))


def about(value):
    """Other CPUs round differently."""
    return pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value


def differences(end, name):
    """A later release may add to what is recorded."""
    recorded = json.loads((RELEASE / name / "end.json").read_text())
    return {
        key: (end.get(key, "missing"), it)
        for key, it in recorded.items()
        if end.get(key, "missing") != about(it)
    }


@pytest.mark.parametrize("name", MADE["RUNS"])
def test_a_run_resumes_to_the_recorded_end(name, tmp_path):
    end = resumed(name, tmp_path)  # any HookcoreWarning is an error
    assert end["resumed at"] == MADE["SAVED_STEP"]
    assert differences(end, name) == {}


@pytest.mark.parametrize(
    "hook",
    [
        "CheckpointHook",
        "CsvLogHook",
        "EarlyStopHook",
        "HistoryHook",
        "LogHook",
        "LrHook",
        "ModelEmaHook",
        "ProbeDataHook",
        "ReduceLrOnPlateauHook",
        "RollbackHook",
        "TensorboardLogHook",
        "ValLossHook",
    ],
)
def test_the_recorded_end_depends_on_each_hooks_state(hook, tmp_path, monkeypatch):
    monkeypatch.setattr(getattr(hooks, hook), "load_state_dict", lambda self, state: None)
    assert differences(resumed("arrays-and-hooks", tmp_path), "arrays-and-hooks")
