"""Runs of format versions 2 and 3 resume for ever, with their logs."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from hookcore.conformance._expect import close

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", [2, 3])
def test_a_committed_run_resumes_to_the_recorded_end(kit, version, tmp_path):
    made, stored = runpy.run_path(str(HERE / "format_2" / "make.py")), HERE / f"format_{version}"
    run = shutil.copytree(stored / kit.name / "run", tmp_path / "run")
    manifest = max(run.glob("checkpoints/*/manifest.json"))
    assert json.loads(manifest.read_text())["format_version"] == version
    trainer, end = made["fit"](kit, run)
    assert trainer.resume_step == made["SAVED_STEP"]
    recorded = json.loads((stored / kit.name / "end.json").read_text())
    close(end, recorded, "the end", tolerance=1e-4)  # other CPUs round differently
    for name, first in (("metrics.jsonl", 1), ("fingerprints.jsonl", 0)):
        lines = (run / name).read_text().splitlines()
        assert [json.loads(it)["step"] for it in lines] == list(range(first, 10))


def test_a_list_of_nnx_modules_resumes_from_format_2(tmp_path):
    stored = HERE / "format_2_nnx_list"
    made = runpy.run_path(str(stored / "make.py"))
    trainer, end = made["fit"](shutil.copytree(stored / "run", tmp_path / "run"), 9)
    assert trainer.resume_step == made["SAVED_STEP"]
    close(end, json.loads((stored / "end.json").read_text()), "the end", tolerance=1e-4)
    trainer.load_weights(stored / "run", ema=True)
