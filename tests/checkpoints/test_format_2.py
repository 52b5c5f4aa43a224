"""Runs of format version 2 resume for ever, with their logs."""

import json
import runpy
import shutil
from pathlib import Path

from hookcore.conformance._expect import close

FORMAT_2 = Path(__file__).with_name("format_2")


def test_a_committed_run_resumes_to_the_recorded_end(kit, tmp_path):
    made = runpy.run_path(str(FORMAT_2 / "make.py"))
    run = shutil.copytree(FORMAT_2 / kit.name / "run", tmp_path / "run")
    trainer, end = made["fit"](kit, run)
    assert trainer.resume_step == made["SAVED_STEP"]
    recorded = json.loads((FORMAT_2 / kit.name / "end.json").read_text())
    close(end, recorded, "the end", tolerance=1e-4)  # other CPUs round differently
    for name, first in (("metrics.jsonl", 1), ("fingerprints.jsonl", 0)):
        lines = (run / name).read_text().splitlines()
        assert [json.loads(it)["step"] for it in lines] == list(range(first, 10))
