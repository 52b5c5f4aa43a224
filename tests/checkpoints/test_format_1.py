"""Checkpoints of format version 1 resume for ever."""

import json
import runpy
import shutil
from pathlib import Path

from hookcore.conformance._expect import close

FORMAT_1 = Path(__file__).with_name("format_1")


def test_a_committed_checkpoint_resumes_to_the_recorded_end(kit, tmp_path):
    made = runpy.run_path(str(FORMAT_1 / "make.py"))
    shutil.copytree(FORMAT_1 / kit.name, tmp_path / "old")
    trainer, end = made["fit"](kit, tmp_path / "new", resume=tmp_path / "old")
    assert trainer.resume_step == made["SAVED_STEP"]
    recorded = json.loads((FORMAT_1 / kit.name / "end.json").read_text())
    close(end, recorded, "the end", tolerance=1e-4)  # other CPUs round differently
