"""The file and thread helpers of `hookcore.tools`."""

import json
import threading
import time

import pytest

from hookcore.conformance._fixtures import dot_trainer, ones
from hookcore.hooks import LogHook
from hookcore.tools import RetryingWorker, cut_log, replacing


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "new/file.txt"
    with replacing(path) as draft:
        draft.write_text("first")
        assert not path.exists()
    with pytest.raises(KeyError), replacing(path) as draft:
        draft.write_text("half")
        raise KeyError
    assert {it.name: it.read_text() for it in path.parent.iterdir()} == {"file.txt": "first"}


@pytest.mark.parametrize(
    ("steps", "last_step", "resume_step", "kept", "aside"),
    [
        ("12345", 2, 3, "12", ["#345"]),
        ("123", 2, 3, "12", []),
        ("123", None, None, "", ["#123"]),
        ("19345", 4, 4, "1934", ["#5"]),
        ("12521", 2, 2, "12", ["#521"]),
    ],
)
def test_a_log_is_cut_after_a_step(tmp_path, steps, last_step, resume_step, kept, aside):
    path = tmp_path / "log"
    path.write_text(f"#{steps}")
    records = [(end, int(step)) for end, step in enumerate(steps, 2)]
    assert cut_log(path, records, last_step, resume_step, header=1) == 1 + len(kept)
    assert path.read_text() == f"#{kept}"
    assert [it.read_text() for it in tmp_path.glob("set-aside/*")] == aside


def test_a_resume_passes_30_mb_of_zeros_in_linear_time(any_kit, tmp_path):
    """A power cut leaves them. Quadratic time would be minutes."""
    dot_trainer(any_kit, LogHook(1), work_dir=tmp_path).fit(ones(2), max_epochs=1)
    path = tmp_path / "metrics.jsonl"
    with path.open("ab") as file:
        file.write(bytes(30_000_000))
    started = time.thread_time()
    dot_trainer(any_kit, LogHook(1), work_dir=tmp_path).fit(ones(2), max_epochs=2)
    assert time.thread_time() - started < 5
    assert [json.loads(it)["step"] for it in path.read_text().splitlines()] == [1, 2, 3, 4]


def test_work_that_fails_is_tried_again_at_once_when_it_must_finish():
    errors, noticed = [OSError("away")], []

    def work():
        if errors:
            raise errors.pop()

    worker = RetryingWorker(work, "test", first_pause=600, on_failure=noticed.append)
    worker.start()
    worker.ask()
    assert not worker.wait(60) and noticed == [worker.fault]
    assert worker.finish(60) and worker.fault is None
    worker.close()


def test_work_that_gets_no_further_is_given_up_and_ended():
    may_go_on, ended = threading.Event(), threading.Event()

    def work():
        may_go_on.wait(60)
        try:
            worker.note_progress()
        except Exception:
            ended.set()
            raise

    worker = RetryingWorker(work, "test")
    worker.start()
    worker.ask()
    assert not worker.finish(0.2)
    worker.close()
    may_go_on.set()
    assert ended.wait(60)
