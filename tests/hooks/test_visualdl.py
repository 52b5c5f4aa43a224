import pytest

from hookcore import ConfigError
from hookcore.conformance._fixtures import Crash, crash_after, dot_trainer, ones
from hookcore.conformance._tracked import visualdl_points
from hookcore.hooks import CheckpointHook, VisualDLHook


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # where importing it makes a folder


def points(folder, tag):
    return [(step, round(value, 6)) for step, value in visualdl_points(folder)(tag)]


def test_a_resumed_run_has_each_step_once(kit, tmp_path):
    def run(*more):
        hooks = VisualDLHook(1), CheckpointHook(2), *more
        dot_trainer(kit, *hooks, work_dir=tmp_path).fit(ones(3), ones(1), max_epochs=2)

    with pytest.raises(Crash):
        run(crash_after(5))
    with next((tmp_path / "visualdl").glob("*vdlrecords*")).open("ab") as file:
        file.write(b"\x30\0\0\0\0\0\0\0torn")
    run()
    assert points(tmp_path / "visualdl", "train/loss") == [(t + 1, -t / 10) for t in range(6)]
    assert points(tmp_path / "visualdl", "val/loss") == [(3, -0.3), (6, -0.6)]


def test_its_own_folder_or_none(any_kit, tmp_path):
    dot_trainer(any_kit, VisualDLHook(2, log_dir=tmp_path / "own")).fit(ones(2), max_epochs=1)
    assert points(tmp_path / "own", "lr") == [(2, 0.1)]
    with pytest.raises(ConfigError, match="nowhere to write"):
        dot_trainer(any_kit, VisualDLHook()).fit(ones(1), max_epochs=1)
