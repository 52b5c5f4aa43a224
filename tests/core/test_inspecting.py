"""The commands on folders as people have them: killed, mixed with other files, oddly named."""

import io
import json
import sys

import pytest

from hookcore._cli import main

PARTS = dict.fromkeys(("start", "train", "data", "evaluation", "checkpoint", "lost"), 1.0)


def lines(path, *rows):
    path.write_text("".join(json.dumps(it) + "\n" for it in rows))


def attempt(status="finished", **fields):
    times = {"began": 1.0, "ended": 7.0, "time": PARTS, "slowest_rank": None, "reason": None}
    counts = {"first_step": 0, "step": 4, "epoch": 0, "total_steps": 24}
    return {"attempt": "a", "status": status, "metrics": {}, **times, **counts, **fields}


def run(folder, metrics=None, config=None):
    folder.mkdir()
    lines(folder / "attempts.jsonl", attempt())
    lines(folder / "metrics.jsonl", {"step": 4, **(metrics or {"val/loss": 1.0})})
    (folder / "run-config.json").write_text(json.dumps(config or {}))
    return folder


@pytest.fixture
def said(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return call


def test_a_killed_run_has_come_as_far_as_its_log(tmp_path, said):
    stale = attempt("running", first_step=8, step=9, metrics={"train/loss": 5.0})
    lines(tmp_path / "attempts.jsonl", attempt("running", step=0), stale)
    lines(tmp_path / "metrics.jsonl", {"step": 20, "epoch": 2, "train/loss": 2.0})
    assert "killed in epoch 3, at step 20 of 24" in said("inspect", tmp_path)
    [found] = json.loads(said("inspect", "--json", tmp_path))
    assert (found["step"], found["metrics"]) == (20, {"train/loss": 2.0})
    assert [it["step"] for it in found["attempts"]] == [8, 20]


def test_checkpoints_that_a_host_keeps_are_told_of(tmp_path, said):
    folder = run(tmp_path / "a")
    assert "last checkpoint" not in said("inspect", folder)
    lines(folder / "events.jsonl", *({"step": it, "event": "checkpoint"} for it in (2, 4)))
    assert "of step 4, is not here. Inside a trainer such as" in said("inspect", folder)


@pytest.mark.parametrize("name", ["checkpoint-6", "lightning_logs/version_0/checkpoints/a.ckpt"])
def test_a_hosts_own_folder_is_not_said_to_have_no_checkpoint(tmp_path, said, name):
    (tmp_path / name).mkdir(parents=True)
    text = said("inspect", tmp_path, status=1)
    assert str(tmp_path / name) in text and "no checkpoint" not in text


def test_long_settings_show_where_they_differ(tmp_path, said):
    ends = ["a.csv", f"b/{'x' * 30}/1.csv", f"b/{'x' * 30}/2.csv"]
    for at, end in enumerate(ends):
        run(tmp_path / str(at), config={"data": f"/a/very/long/path/to/the/data/{end}"})
    rows = said("inspect", *sorted(tmp_path.iterdir())).splitlines()[1:]
    assert ["a.csv" in rows[0], "/1" in rows[1], "/2" in rows[2]] == [True] * 3


def test_many_training_metrics_hide_no_validation_and_the_rest_is_counted(tmp_path, said):
    metrics = {f"train/{it}": 1.0 for it in range(30)} | {"val/accuracy": 0.5}
    text = said("inspect", run(tmp_path / "a", metrics))
    assert "val/accuracy" in text and "--json has 11 more." in text


def test_json_is_sorted_if_asked(tmp_path, said):
    folders = [run(tmp_path / it, {"val/f1": score}) for it, score in (("a", 0.1), ("b", 0.2))]
    found = json.loads(said("inspect", "--json", "--sort", "val/f1:max", *folders))
    assert [it["name"] for it in found] == ["b", "a"]


@pytest.mark.parametrize("part", ["checkpoints", "metrics.jsonl"])
def test_a_part_of_a_run_stands_for_it(tmp_path, said, part):
    ((folder := run(tmp_path / "a")) / "checkpoints").mkdir()
    assert said("inspect", folder / part) == said("inspect", folder)


def test_a_report_passes_over_what_else_a_star_matches(tmp_path, said):
    run(tmp_path / "a")
    (tmp_path / "queued").mkdir()
    (page := tmp_path / "report.html").touch()
    assert "passed over" in said("report", *tmp_path.iterdir(), "-o", page)
    assert "val/loss" in page.read_text()
    assert "not a folder" in said("report", tmp_path / "a", tmp_path / "typo", "-o", page, status=1)


def test_any_name_on_a_narrow_console(tmp_path, monkeypatch):
    run(tmp_path / "~no such user", {"val/精度": 0.5})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["inspect", "~no such user"]) == 0
    console.seek(0)
    assert r"val/\u7cbe\u5ea6" in console.read()
