"""Runs that a release has saved with the hooks of a modelscope or scepter configuration."""

import runpy
import shutil
from pathlib import Path

import pytest

pytest.importorskip("torch")

STORED = Path(__file__).with_name("configured_hooks")
make = runpy.run_path(str(STORED / "make.py"))
WITH_STATE = {
    "modelscope": [
        "BestCkptSaverHook",
        "CheckpointHook",
        "EarlyStopHook",
        "EarlyStopHook val/loss",
        "HistoryHook",
        "LogHook",
        "LrHook",
    ],
    "scepter": [
        "CheckpointHook",
        "HistoryHook",
        "LogHook",
        "LrHook",
        "ModelEmaHook",
        "ProbeDataHook",
        "ProbeDataHook eval",
        "ValLossHook",
    ],
}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("dialect", WITH_STATE)
def test_each_hook_gets_its_state_back(dialect, tmp_path):
    shutil.copytree(STORED / dialect, tmp_path / "stored")
    resumed = make["train"](dialect, tmp_path / "stored", make["LAST_STEP"])
    whole = make["train"](dialect, tmp_path / "whole", make["LAST_STEP"])
    assert resumed.resume_step == make["STOPPED_AT"]
    assert resumed.model.weight.item() == whole.model.weight.item()

    def state_of(hook):  # the release that has stored it did not log the gradient's norm
        return repr(
            {name: it for name, it in hook.state_dict().items() if name != "train/grad_norm"}
        )

    states = [
        {it.name: state_of(it) for it in run.hooks if it.checkpointable} for run in (resumed, whole)
    ]
    assert sorted(states[0]) == WITH_STATE[dialect] and states[0] == states[1]
