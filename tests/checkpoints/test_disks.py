"""Disks that cannot sync, have no modes, or take only a part of a write."""

import csv
import errno
import json
import os
import resource

import numpy as np
import pytest

from hookcore import CheckpointError
from hookcore._checkpoint.mirror import Mirror
from hookcore.conformance._fixtures import On, at_step, dot_trainer, logged_rows, ones
from hookcore.hooks import CheckpointHook, CsvLogHook, LogHook, SafetensorsHook
from hookcore.hooks._logging import csv as _csv


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_disk_without_fsync_and_chmod(kit, tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(number))
    monkeypatch.setattr(os, "chmod", failing(errno.EPERM))
    for work_dir, epochs in (("a", 1), ("b", 2)):
        hooks = CheckpointHook(remote=tmp_path / "mirror"), CsvLogHook(1), SafetensorsHook()
        trainer = dot_trainer(kit, *hooks, work_dir=tmp_path / work_dir)
        trainer.fit(ones(2), max_epochs=epochs)
    assert trainer.resume_step == 2


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_a_sync_that_really_fails_is_an_error(any_kit, tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(number))
    with pytest.raises(CheckpointError, match=os.strerror(number)):
        dot_trainer(any_kit, work_dir=tmp_path).fit(ones(2), max_epochs=1)


@pytest.mark.parametrize(
    ("kind", "name"), [(LogHook, "metrics.jsonl"), (CsvLogHook, "metrics.csv")]
)
def test_a_short_write_leaves_whole_rows_and_raises(any_kit, tmp_path, kind, name):
    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))

    before, path = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / name
    full = at_step(3, lambda _: limit(path.stat().st_size + 20))
    hooks = full, kind(1), On(0, on_error=lambda *_: limit(before[0]))
    try:
        with pytest.raises(OSError, match="too large"):
            dot_trainer(any_kit, *hooks, default_hooks=False, work_dir=tmp_path).fit(
                ones(5), max_epochs=1
            )
    finally:
        limit(before[0])
    lines = path.read_text().splitlines(keepends=True)
    if kind is LogHook:
        steps = [json.loads(line)["step"] for line in lines]
    else:
        steps = [int(row["step"]) for row in csv.DictReader(lines)]
        assert len({line.count(",") for line in lines}) == 1
    assert steps[0] == 1 and lines[-1].endswith("\n")


def test_a_resume_reads_only_the_end_of_the_table(any_kit, tmp_path, monkeypatch):
    def fit(limit):
        dot_trainer(any_kit, CsvLogHook(1), work_dir=tmp_path).fit(ones(9), max_iters=limit)

    fit(3)
    monkeypatch.setattr(_csv, "_rows", None)
    fit(5)
    lines = (tmp_path / "metrics.csv").read_text().splitlines()
    assert [it.partition(",")[0] for it in lines] == ["step", "1", "2", "3", "4", "5"]


def test_the_mirror_is_tidied_twice_in_a_round_however_many_it_holds(
    any_kit, tmp_path, monkeypatch
):
    def fit(limit):
        hook = CheckpointHook(1, keep=None, remote=tmp_path / "mirror")
        dot_trainer(any_kit, hook, work_dir=tmp_path / "run").fit(ones(30), max_iters=limit)

    fit(20)
    calls, tidy = [], Mirror._tidy
    monkeypatch.setattr(Mirror, "_tidy", lambda *it: (calls.append(1), tidy(*it)))
    fit(21)
    assert len(calls) <= 2 * 3  # the start, the save and the end each ask for a round


def test_a_long_history_takes_eight_bytes_for_each_value(any_kit, tmp_path):
    sizes = []
    for epochs in (300, 600):
        trainer = dot_trainer(any_kit, CheckpointHook(None), LogHook(None), work_dir=tmp_path)
        history = trainer.fit(ones(1), max_epochs=epochs)
        folder = tmp_path / "checkpoints" / f"step-{epochs:08d}"
        sizes.append(sum(it.stat().st_size for it in folder.iterdir()))
        assert len(json.dumps(json.loads((folder / "rank-00000.json").read_text())["hooks"])) < 1000
    assert sizes[1] - sizes[0] < 300 * 8 + 500
    assert history.steps["train/loss"] == list(range(1, 601))
    np.testing.assert_allclose(history["train/loss"], -0.1 * np.arange(600), rtol=1e-4)
    assert logged_rows(tmp_path) == []
