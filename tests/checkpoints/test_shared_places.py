"""Folders, mirrors and logs that a run shares with its user, another machine or another run."""

import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from hookcore import ConfigError
from hookcore._checkpoint.remote import Remote
from hookcore.conformance._fixtures import at_step, dot_trainer, ones, scores, w_of
from hookcore.hooks import (
    CheckpointHook,
    CsvLogHook,
    EvalHook,
    ModelEmaHook,
    PredictionWriterHook,
    SafetensorsHook,
    TensorboardLogHook,
    VisualDLHook,
)


def fit(kit, work_dir, steps, *hooks, resume="auto", **options):
    trainer = dot_trainer(kit, *hooks, work_dir=work_dir, **options)
    trainer.fit(ones(20), ones(1), max_iters=steps, resume=resume)
    return trainer


def ranked(**options):
    saves = CheckpointHook(1, keep=1, monitor="val/score", mode="min", **options)
    return saves, EvalHook(1), scores([5, 1, 4, 3, 6, 7, 8])


@pytest.mark.parametrize("has_monitor", [True, False])
def test_a_new_machine_has_the_runs_best_checkpoints(any_kit, tmp_path, has_monitor):
    remote = tmp_path / "mirror"
    fit(any_kit, tmp_path / "a", 5, *ranked(remote=remote, keep_best=2))
    hooks = ranked(remote=remote) if has_monitor else [CheckpointHook(remote=remote)]
    trainer = fit(any_kit, tmp_path / "b", 6, *hooks)
    assert trainer.checkpoint_steps() == [2, 4, 6]
    trainer.load_weights(tmp_path / "b", best=True)
    assert w_of(trainer) == pytest.approx(-0.2)


def test_a_damaged_best_in_the_mirror_does_not_stop_a_resume(any_kit, tmp_path):
    fit(any_kit, tmp_path / "a", 5, *ranked(remote=tmp_path / "mirror"))
    (tmp_path / "mirror/step-00000002/state.json").write_text("{}")
    with pytest.warns(UserWarning, match="damaged"):
        assert fit(any_kit, tmp_path / "b", 6, *ranked(remote=tmp_path / "mirror")).resume_step == 5


def test_a_machine_follows_any_number_of_restarts_on_another(any_kit, tmp_path):
    for machine, lr in (("a", 1), ("b", 2), ("b", 3)):
        saves = CheckpointHook(remote=tmp_path / "mirror")
        fit(any_kit, tmp_path / machine, 1, saves, resume="restart", lr=lr)
    trainer = fit(any_kit, tmp_path / "a", 2, CheckpointHook(remote=tmp_path / "mirror"), lr=3)
    assert (trainer.resume_step, w_of(trainer)) == (1, -6)


def test_a_local_mirror_is_where_the_script_has_named_it(any_kit, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    saves = CheckpointHook(1, keep=1, remote="lr=[1]")
    monkeypatch.chdir("elsewhere")
    fit(any_kit, tmp_path / "a", 2, saves)
    assert fit(any_kit, tmp_path / "b", 3, saves).resume_step == 2
    fit(any_kit, tmp_path / "b", 1, saves, resume="restart")
    assert sorted(os.listdir(tmp_path / "lr=[1]")) == ["previous-1-step-00000003", "step-00000001"]


def test_a_mirrors_error_has_no_secret_of_its_options():
    options = {
        "client_kwargs": {"endpoint_url": "http://me:hunter22@127.0.0.1"},
        "headers": {"Authorization": "opensesame"},
    }
    error = OSError("http://me:hunter22@127.0.0.1/a has refused opensesame")
    assert Remote("s3://a", options).describe(error) == (
        "OSError: http://***@127.0.0.1/a has refused ***"
    )


@pytest.mark.parametrize("first", ["restart", False])
def test_a_requeued_script_with_two_calls_never_goes_back(any_kit, tmp_path, monkeypatch, first):
    def attempt(job, count, limit):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(count))
        trainer, starts = dot_trainer(any_kit, *ranked(), work_dir=tmp_path), []
        for steps, resume in ((3, first), (limit, "best")):
            trainer.fit(ones(20), ones(1), max_iters=steps, resume=resume)
            starts.append(trainer.resume_step)
        return starts

    assert [attempt("1", count, 5 + count) for count in range(3)] == [[None, 2], [5, 5], [6, 6]]
    if first:
        assert attempt("2", 1, 5) == [None, 2]


def test_a_restart_moves_the_runs_files_and_leaves_the_users(any_kit, tmp_path):
    mine = ["checkpoints/base.pt", "linear_probe/run.py", "export/README.md"]
    for name in mine:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("mine")
    ours = ["checkpoints/one.safetensors", "export/one.safetensors"]
    exports = at_step(1, lambda it: [it.save_weights(tmp_path / name) for name in ours])
    fit(any_kit, tmp_path, 2, exports)
    (tmp_path / "checkpoints/last").symlink_to("step-00000002")
    (tmp_path / "checkpoints/epoch_1.pth").touch()
    fit(any_kit, tmp_path, 1, exports, resume="restart", lr=1)
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * 3
    for folder, w in ((tmp_path, -1), (tmp_path / "previous-1", -0.1)):
        assert [load_file(folder / name)["w"][0] for name in ours] == pytest.approx([w, w])
    assert (tmp_path / "previous-1/checkpoints/last/manifest.json").exists()
    assert (tmp_path / "previous-1/checkpoints/epoch_1.pth").exists()


@pytest.mark.parametrize("disk", [None, "/dev/shm"])
def test_checkpoints_stay_behind_their_link(any_kit, tmp_path, disk):
    if disk and not os.path.isdir(disk):
        pytest.skip("needs a second disk")
    with tempfile.TemporaryDirectory(dir=disk) as large:
        (tmp_path / "checkpoints").symlink_to(os.path.relpath(large, tmp_path))
        fit(any_kit, tmp_path, 3, CheckpointHook(1))
        for _ in range(2):
            start = tmp_path / "checkpoints/step-00000002"
            assert fit(any_kit, tmp_path, 3, resume=start).resume_step == 2
        trainer = fit(any_kit, tmp_path, 1, resume="restart")
        assert [it.name for it in Path(large).glob("step-*")] == ["step-00000001"]
        trainer.load_weights(tmp_path / "previous-1")
        assert w_of(trainer) == pytest.approx(-0.3)


def rates_in(log):
    """By step."""
    if log.is_file():
        with log.open() as file:
            return {int(it["step"]): float(it["lr"]) for it in csv.DictReader(file)}
    if (records := log / "vdlrecords.hookcore.log").exists():
        from visualdl.proto.record_pb2 import Record

        content, found = records.read_bytes(), []
        while content:
            end = 8 + int.from_bytes(content[:8], "little")
            found, content = [*found, *Record.FromString(content[8:end]).values], content[end:]
        return {it.id: it.value for it in found if it.tag == "lr"}
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return {it.step: it.value for it in EventAccumulator(str(log)).Reload().Scalars("lr")}


LOGGERS = {CsvLogHook: "path", TensorboardLogHook: "log_dir", VisualDLHook: "log_dir"}


@pytest.mark.parametrize("kind", LOGGERS)
def test_a_log_never_mixes_two_runs(any_kit, tmp_path, kind):
    def run(name, steps, lr):
        fit(any_kit, tmp_path / name, steps, kind(1, **{LOGGERS[kind]: tmp_path / "log"}), lr=lr)
        return rates_in(tmp_path / "log")

    run("a", 2, 1)
    assert run("a", 3, 1) == {1: 1, 2: 1, 3: 1}
    assert run("b", 2, 2) == {1: 2, 2: 2}
    assert run("a", 4, 1) == {3: 1, 4: 1}
    files_of_a = 2 if kind is TensorboardLogHook else 1  # it begins one with each call
    assert len(list(tmp_path.glob("**/set-aside/restarted-*"))) == files_of_a + 1


SECOND_RUN = """
import sys
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import dot_trainer, ones
from hookcore.hooks import CsvLogHook
dot_trainer(load_kit("torch"), CsvLogHook(1, path=sys.argv[1])).fit(ones(1), max_epochs=1)
"""


@pytest.mark.skipif(os.name == "nt", reason="it has no such lock")
def test_a_log_that_is_being_written_is_refused(any_kit, tmp_path):
    command = [sys.executable, "-c", SECOND_RUN, tmp_path / "log"]
    rival = at_step(3, lambda _: subprocess.run(command, capture_output=True, timeout=120).stderr)
    fit(any_kit, None, 4, CsvLogHook(1, path=tmp_path / "log"), rival, lr=1)
    assert b"Another run is writing" in rival.seen[2]
    assert rates_in(tmp_path / "log") == dict.fromkeys(range(1, 5), 1)


def test_no_export_replaces_other_weights(any_kit, tmp_path):
    def exported(pattern):
        return [load_file(it)["w"][0] for it in tmp_path.glob(pattern)]

    with pytest.raises(ConfigError, match="its own prefix"):
        fit(any_kit, tmp_path, 1, ModelEmaHook(0.5), SafetensorsHook(), SafetensorsHook(ema=True))
    for ema in (False, False, True):
        fit(any_kit, tmp_path, 1, ModelEmaHook(0.5), SafetensorsHook(ema=ema), lr=1)
    assert (exported("safetensors/*"), exported("set-aside/*.safetensors")) == ([-0.5], [-1])


def test_a_csv_file_is_written_behind_its_link(any_kit, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/metrics.csv").symlink_to("../log.csv")
    for steps in (1, 2):
        fit(any_kit, tmp_path / "a", steps, CsvLogHook(1), lr=1)
    assert rates_in(tmp_path / "log.csv") == {1: 1, 2: 1}


def test_predictions_leave_the_users_files(any_kit, tmp_path):
    (tmp_path / "batch-labels.npz").write_text("mine")
    dot_trainer(any_kit, PredictionWriterHook(tmp_path)).predict(ones(1))
    assert (tmp_path / "batch-labels.npz").read_text() == "mine"
