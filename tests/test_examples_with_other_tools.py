"""The examples with accelerate, TRL and Optuna, in short form."""

import importlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState, GradientState

from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import Crash, crash_after

EXAMPLES = Path(__file__).parents[1] / "examples"
SIZES = {"length": 8, "held_out": 4}
SHORT = {"steps": 20, "every": 2, "min_delta": 1.0, **SIZES}
KILLED_RUN = f"""
import os, signal, sys, trl_lora
from hookcore.conformance._fixtures import at_step
kill = at_step(5, lambda _: os.kill(os.getpid(), signal.SIGKILL))
trl_lora.train(sys.argv[1], hooks=[kill], **{SHORT})
"""


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_accelerate(tmp_path):
    main = importlib.import_module("with_accelerate").main
    with pytest.raises(Crash):
        main(tmp_path, epochs=2, hooks=[crash_after(35)])
    accuracy, has_the_plain_weights = main(tmp_path, epochs=2)
    assert accuracy > 0.8 and has_the_plain_weights


def test_optuna_search(tmp_path):
    study = importlib.import_module("optuna_search").main(tmp_path, trials=7, epochs=3)
    pruned = [it for it in study.trials if it.state.name == "PRUNED"]
    assert pruned and min(len(it.intermediate_values) for it in pruned) < 3
    assert study.best_value > 0.8


def test_trl_lora(tmp_path):
    example = importlib.import_module("trl_lora")
    try:
        example.AutoTokenizer.from_pretrained(example.NAME)
    except OSError as error:
        pytest.skip(f"The model hub cannot be reached: {error}")

    def results(folder):
        texts = [
            json.loads(it.read_text()) for it in sorted(folder.glob("train_probe/*/meta.json"))
        ]
        return texts, (folder / "pretrained/adapter_model.safetensors").read_bytes()

    unbroken = example.train(tmp_path / "unbroken", **SHORT).history["val/loss"]
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, tmp_path / "run"], cwd=EXAMPLES)
    assert killed.returncode == -signal.SIGKILL
    resumed = example.train(tmp_path / "run", **SHORT)
    assert (resumed.resume_step, resumed.step) == (4, 6)
    assert "val/loss has not improved" in resumed.stop_reason
    equal(resumed.history["val/loss"], unbroken)
    texts, adapter = results(tmp_path / "run")
    assert (texts, adapter) == results(tmp_path / "unbroken") and len(adapter) < 1e6
    assert [it["step"] for it in texts] == [2, 4, 6]
    assert texts[-1]["probes"]["generated"]["values"][0][0].startswith("A function is")
    # No later score beats the first by min_delta.
    assert unbroken[0] != pytest.approx(unbroken[1], abs=1e-4)
    assert example.score(tmp_path / "run/pretrained", **SIZES) == pytest.approx(
        unbroken[0], abs=1e-5
    )
