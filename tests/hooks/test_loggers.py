import csv
import io
import json
import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hookcore import ConfigError, HookcoreWarning, ProbeData
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash_after,
    dot_trainer,
    logged_rows,
    ones,
    rows,
)
from hookcore.conformance._tracked import tensorboard_points, tensorboard_reader
from hookcore.hooks import CheckpointHook, CsvLogHook, LoggerHook, LogHook, TensorboardLogHook
from hookcore.hooks._logging.csv import _heading


class Recorder(LoggerHook):
    def __init__(self, every):
        super().__init__(every)
        self.calls, self.rows = [], {}

    def open(self, trainer, last_step):
        self.calls.append(("open", last_step))

    def write(self, trainer, step, row):
        self.calls.append(step)
        self.rows[step] = row

    def close(self, trainer):
        self.calls.append("close")


def logging_each_step(values):
    return On(after_train_iter=lambda trainer: trainer.log(values))


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_row_joins_training_logging_and_evaluation(any_kit):
    recorder = Recorder(2)
    at_end = On(after_train_epoch=lambda it: it.log({"step": 7, "own": it.epoch + 0.5}))
    dot_trainer(any_kit, recorder, at_end).fit(rows(1, 1, size=4), ones(1), max_epochs=2)
    assert recorder.calls == [("open", None), 2, 4, "close"]
    row = recorder.rows[4]
    measured = {name: row.pop(name) for name in list(row) if name.startswith("time/")}
    assert row == pytest.approx(
        {"epoch": 1, "train/loss": -0.25, "lr": 0.1, "logged/step": 7, "own": 1.5, "val/loss": -0.4}
    )
    seconds = measured["time/data"] + measured["time/step"]
    assert measured["time/samples_per_second"] == pytest.approx(4 / seconds)
    assert measured["time/left"] == 0


def test_without_an_interval_only_evaluations_are_rows(any_kit):
    recorder = Recorder(None)
    trainer = dot_trainer(any_kit, recorder)
    trainer.fit(ones(3), ones(1), max_epochs=1)
    trainer.evaluate(ones(1))
    assert recorder.calls == [("open", None), 3, "close"]
    assert recorder.rows[3] == pytest.approx({"epoch": 0, "val/loss": -0.3})


def test_what_is_logged_after_the_last_report_is_kept(any_kit):
    recorder = Recorder(2)
    dot_trainer(any_kit, recorder, On(after_run=lambda it: it.log({"final": 3}))).fit(
        ones(2), max_epochs=1
    )
    assert recorder.rows[2]["final"] == 3


@pytest.mark.parametrize("priority", ["NORMAL", 200])
def test_evaluating_in_before_run_gives_step_0_and_erases_nothing(any_kit, tmp_path, priority):
    first = On(priority, before_run=lambda trainer: trainer.evaluate(ones(1)))
    trainer = dot_trainer(
        any_kit, first, LogHook(1), w=[5.0], work_dir=tmp_path, default_hooks=False
    )
    for epochs in (1, 2):
        trainer.fit(ones(2), max_epochs=epochs)
    assert [it["step"] for it in logged_rows(tmp_path)] == [0, 1, 2, 3, 4]
    assert logged_rows(tmp_path)[0]["val/loss"] == 5


@pytest.mark.filterwarnings("ignore::hookcore.HookcoreWarning")
def test_a_logger_that_sat_out_a_stretch_keeps_its_rows(any_kit, tmp_path):
    for epochs, loggers in enumerate([[CsvLogHook(1)], [], [CsvLogHook(1)]], 1):
        dot_trainer(any_kit, *loggers, work_dir=tmp_path).fit(ones(2), max_epochs=epochs)
    assert [it[0] for it in table(tmp_path / "metrics.csv")] == ["step", "1", "2", "5", "6"]


def test_a_new_run_in_an_old_folder_starts_its_logs_anew(any_kit, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "old": 1}\n')
    (tmp_path / "events.jsonl").write_text('{"step": 9, "event": "resume"}\n')
    dot_trainer(any_kit, work_dir=tmp_path).fit(ones(2), max_epochs=1)
    assert [it["step"] for it in logged_rows(tmp_path)] == [2]
    assert json.loads((tmp_path / "events.jsonl").read_text())["event"] == "checkpoint"


def test_ends_torn_by_a_kill_are_dropped(any_kit, tmp_path):
    def fit(epochs):
        loggers = LogHook(1), CsvLogHook(1), TensorboardLogHook(1)
        dot_trainer(any_kit, *loggers, work_dir=tmp_path).fit(ones(2), max_epochs=epochs)

    fit(1)
    torn = {
        "metrics.jsonl": b'{"step": 3' + b" " * 200_000,
        "events.jsonl": b'{"st',
        "metrics.csv": b"1",
    }
    for pattern, end in {**torn, "tensorboard/*": b"\xff" * 30}.items():
        [path] = tmp_path.glob(pattern)
        path.write_bytes(path.read_bytes() + end)
    fit(2)
    assert [it["step"] for it in logged_rows(tmp_path)] == [1, 2, 3, 4]
    assert [it[0] for it in table(tmp_path / "metrics.csv")[1:]] == ["1", "2", "3", "4"]
    assert [it[0] for it in tensorboard_points(tmp_path / "tensorboard")("lr")] == [1, 2, 3, 4]
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert [it["event"] for it in events] == ["checkpoint", "resume", "checkpoint"]


def test_odd_names_and_values_stay_data(any_kit, tmp_path):
    values = {"=1+1": -2.5, "'=1+1": math.nan, 'a,"b"\nc': math.inf, "x;@y": -math.inf}
    hooks = logging_each_step(values), CsvLogHook()
    dot_trainer(any_kit, *hooks, work_dir=tmp_path).fit(ones(1), max_epochs=1)
    cells = dict(zip(*table(tmp_path / "metrics.csv"), strict=True))
    headings = ["'=1+1", "''=1+1", 'a,"b"\nc', "x;'@y"]
    assert [cells[it] for it in headings] == ["-2.5", "nan", "inf", "-1e999"]
    assert [logged_rows(tmp_path)[0][it] for it in values] == [-2.5, None, None, None]


@given(st.sets(st.text("=+-@'\"; \ta", max_size=4), max_size=30))
def test_headings_are_distinct_and_never_formulas(names):
    headings = set(map(_heading, names))
    assert len(headings) == len(names)
    cells = [cell for heading in headings for cell in heading.replace("\t", ";").split(";")]
    assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]


def test_a_column_of_lost_rows_goes_with_them(any_kit, tmp_path):
    def fit(*hooks):
        trainer = dot_trainer(any_kit, CsvLogHook(1), CheckpointHook(2), *hooks, work_dir=tmp_path)
        trainer.fit(ones(4), max_epochs=1)

    with pytest.raises(Crash):
        fit(at_step(3, lambda trainer: trainer.log({"lost": 1})), crash_after(3))
    assert [it[-1] for it in table(tmp_path / "metrics.csv")] == ["lost", "", "", "1.0"]
    fit()
    assert "lost" not in table(tmp_path / "metrics.csv")[0]


def test_someone_elses_table_is_refused_before_training(any_kit, tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("id,label\n1,cat\n")
    trainer = dot_trainer(any_kit, CsvLogHook(path=path))
    with pytest.raises(ConfigError, match="will not overwrite"):
        trainer.fit(ones(1), max_epochs=1)
    assert (trainer.step, path.read_text()) == (0, "id,label\n1,cat\n")
    with pytest.raises(ConfigError, match="must be a local path"):
        TensorboardLogHook(log_dir="s3://bucket/logs")


@pytest.mark.parametrize(
    ("kind", "option"), [(CsvLogHook, "path"), (TensorboardLogHook, "log_dir")]
)
def test_without_a_work_dir_it_needs_a_place(any_kit, tmp_path, monkeypatch, kind, option):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=f"give the hook a {option}"):
        dot_trainer(any_kit, kind()).fit(ones(1), max_epochs=1)
    assert not list(tmp_path.iterdir())
    dot_trainer(any_kit, kind(**{option: "new/place"})).fit(ones(1), max_epochs=1)
    assert (tmp_path / "new" / "place").exists()


def test_a_running_tensorboard_forgets_the_lost_steps(any_kit, tmp_path):
    def fit(*hooks):
        hooks = (
            TensorboardLogHook(1),
            CheckpointHook(2),
            logging_each_step({"n": len(hooks)}),
            *hooks,
        )
        dot_trainer(any_kit, *hooks, work_dir=tmp_path).fit(ones(4), max_epochs=1)

    with pytest.raises(Crash):
        fit(crash_after(3))
    reader = tensorboard_reader(tmp_path / "tensorboard")
    assert [it.step for it in reader.Scalars("n")] == [1, 2, 3]
    fit()
    assert [(it.step, it.value) for it in reader.Reload().Scalars("n")] == [
        (1, 1),
        (2, 1),
        (3, 0),
        (4, 0),
    ]


def test_tensorboard_takes_each_form_of_probe(any_kit, tmp_path):
    def offer(trainer):
        planes = np.stack([np.full((2, 5), it) for it in (-1.0, 0.0, 1.0)])
        style = {"is_image": True, "channels_first": True, "value_range": (-1, 1)}
        trainer.probe("seen", ProbeData({"chw": planes, "flat": np.zeros(7)}, **style))
        trainer.probe("more", {"pillow": Image.new("L", (2, 2), 9), "texts": ["a", "b"], "n": 3})
        trainer.probe("array", np.zeros((4, 4)))

    hooks = On(after_train_epoch=offer), TensorboardLogHook(1000)
    with pytest.warns(HookcoreWarning, match=r"train/seen/flat.*shape is \(7,\)"):
        dot_trainer(any_kit, *hooks, work_dir=tmp_path).fit(ones(2), max_epochs=2)
    reader = tensorboard_reader(tmp_path / "tensorboard")
    assert sorted(reader.Tags()["images"]) == ["train/more/pillow", "train/seen/chw"]
    assert [it.step for it in reader.Images("train/seen/chw")] == [2, 4]
    image = Image.open(io.BytesIO(reader.Images("train/seen/chw")[0].encoded_image_string))
    assert (image.size, image.getpixel((0, 0))) == ((5, 2), (0, 128, 255))
    assert reader.Tensors("train/more/texts")[0].tensor_proto.string_val == [b"a\n\nb"]


def test_a_missing_tensorboard_names_its_extra(any_kit, monkeypatch):
    monkeypatch.delitem(sys.modules, "hookcore.hooks._logging.event_file", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[tensorboard\]"):
        dot_trainer(any_kit, TensorboardLogHook())
