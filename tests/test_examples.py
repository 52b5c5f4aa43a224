import importlib
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hookcore.conformance._expect import close, equal

EXAMPLES = Path(__file__).parents[1] / "examples"
each_backend = pytest.mark.parametrize("backend", ["torch", "paddle", "jax"])


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@each_backend
def test_digits(backend):
    assert importlib.import_module("digits").main([backend])[backend] >= 0.95


@each_backend
def test_convnet(backend, tmp_path):
    assert importlib.import_module("convnet").main(backend, tmp_path, iters=100) > 0.8


def test_linen_convnet():
    accuracy, gap = importlib.import_module("linen_convnet").main(epochs=1)
    assert accuracy > 0.8 and gap < 1e-5


@each_backend
def test_gan(backend):
    assert importlib.import_module("gan").main(backend).mean() == pytest.approx(3, abs=0.3)


def test_one_hook_in_eight_loops(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    example = importlib.import_module("eight_loops")
    example.main(list(example.LOOPS))
    w, step, losses = np.zeros((2, 1)), 0, [1.0]
    while step % 2 or np.mean(losses[-2:]) >= 1e-3:
        x, y = (np.split(it, 4)[step % 4] for it in (example.X, example.Y))
        losses.append(np.mean((x @ w - y) ** 2))
        w, step = w - 0.1 * 2 * x.T @ (x @ w - y) / 16, step + 1
    found = re.findall(r"(\S+): the loss .* step (\d+), on (\S+), (\S+)", capfd.readouterr().out)
    assert len(found) == 8
    close(
        {it[0]: list(map(float, it[1:])) for it in found},
        {name: [step, *w.ravel()] for name in example.LOOPS},
        tolerance=1e-4,
    )


SMALL = {"iters": 2, "every": 1, "length": 12, "batch_size": 2}
KILLED_RUN = f"""
import os, signal, sys, finetune_gpt2
from hookcore.conformance._fixtures import On
kill = On(after_checkpoint=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
finetune_gpt2.main(sys.argv[1], hooks=[kill], **{SMALL})
"""


def test_finetune_gpt2(tmp_path):
    example = importlib.import_module("finetune_gpt2")
    try:
        example.AutoTokenizer.from_pretrained(example.NAME)
        original = example.AutoModelForCausalLM.from_pretrained(example.NAME).lm_head.weight
    except OSError as error:
        pytest.skip(f"The model hub cannot be reached: {error}")

    unbroken = example.main(tmp_path / "unbroken", **SMALL)
    wanted = [unbroken.history, unbroken.get_weights()]
    del unbroken
    shutil.rmtree(tmp_path / "unbroken")  # each checkpoint is a gigabyte
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, tmp_path / "run"], cwd=EXAMPLES)
    assert killed.returncode == -signal.SIGKILL
    resumed = example.main(tmp_path / "run", **SMALL)
    assert resumed.resume_step == 1
    equal([resumed.history, resumed.get_weights()], wanted)

    meta = json.loads((tmp_path / "run/train_probe/step-2/meta.json").read_text())
    assert "A function is" in json.dumps(meta["probes"]["generated"])
    loaded = example.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").lm_head.weight
    equal(loaded.detach().numpy(), wanted[1]["lm_head.weight"])
    assert not loaded.equal(original)
    shutil.rmtree(tmp_path / "run")
