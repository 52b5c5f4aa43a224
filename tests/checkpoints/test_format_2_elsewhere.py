"""Mirrors of format version 2, and hooks' state in hosts' checkpoints, resume for ever."""

import json
import os
import runpy
import shutil
from pathlib import Path

import pytest

from hookcore.conformance._expect import close
from hookcore.hooks import CheckpointHook

STORED = Path(__file__).with_name("format_2_elsewhere")
MADE = runpy.run_path(str(STORED / "make.py"))


def recorded_end(name):
    return json.loads((STORED / name / "end.json").read_text())


def test_a_mirror_resumes_on_a_new_machine(kit, tmp_path):
    mirror = shutil.copytree(STORED / kit.name / "mirror", tmp_path / "mirror")
    trainer, end = MADE["fit"](kit, tmp_path / "run", CheckpointHook(1, remote=mirror))
    assert trainer.resume_step == MADE["SAVED_STEP"]
    close(end, recorded_end(kit.name), "the end", tolerance=1e-4)  # other CPUs round differently
    # Format 2 does not say that this run kept all, so only a given `keep` may delete its own.
    assert sorted(int(it[5:]) for it in os.listdir(mirror)) == [2, 4, 7, 8, 9]


@pytest.mark.parametrize("host", ["lightning", "transformers"])
def test_the_hooks_state_in_a_hosts_checkpoint_resumes(host, tmp_path):
    [saved] = shutil.copytree(STORED / host, tmp_path / "old").glob("checkpoint-*")
    job, end = MADE["fit_in_host"](host, tmp_path / "new", saved)
    assert job.trainer.resume_step == MADE["SAVED_STEP"]
    close(end, recorded_end(host), "the end", tolerance=1e-4)
