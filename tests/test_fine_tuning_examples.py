import importlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hookcore import CheckpointError
from hookcore.conformance._expect import equal
from hookcore.hooks import CheckpointHook, ModelEmaHook

EXAMPLES = Path(__file__).parents[1] / "examples"
SHORT = {"every": 2, "patience": 2, "min_delta": 1.0, "held_out": 16, "length": 8}
KILLED_RUN = f"""
import os, signal, sys, lora
from hookcore.conformance._fixtures import On
kill = On(after_checkpoint=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
lora.main(sys.argv[1], hooks=[kill], **{SHORT})
"""


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def downloaded(load):
    try:
        return load()
    except OSError as error:
        pytest.skip(f"The model hub cannot be reached: {error}")


def test_lora(tmp_path):
    example = importlib.import_module("lora")
    base = downloaded(example.base_model)
    unbroken = example.main(tmp_path / "unbroken", **SHORT)
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, tmp_path / "run"], cwd=EXAMPLES)
    assert killed.returncode == -signal.SIGKILL
    resumed = example.main(tmp_path / "run", **SHORT)
    assert (resumed.resume_step, resumed.step) == (2, 6)
    assert "val/auc has not improved" in resumed.stop_reason
    equal([resumed.history, resumed.get_weights()], [unbroken.history, unbroken.get_weights()])

    best = example.peft.PeftModel.from_pretrained(base, resumed.best_checkpoint)
    outputs = [example.loss_fn(best, it) for it in example.loaders(16, 8)[1]]
    y, score = (example.torch.cat([it[key] for it in outputs]).detach() for key in ("y", "score"))
    assert example.roc_auc_score(y, score) == max(resumed.history["val/auc"])


def test_a_lora_checkpoint_is_the_adapter_its_moments_and_its_average(tmp_path, monkeypatch):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    from hookcore.backends.torch import Trainer, _tensors

    base = downloaded(lambda: AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"))
    model = peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True))
    hooks = ModelEmaHook(), CheckpointHook(1, save_frozen=False)
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = Trainer(
        model, optimizer, lambda it, x: it(x, labels=x).loss, hooks=hooks, work_dir=tmp_path
    )
    read, to_numpy = [], _tensors.TorchTensors.to_numpy

    def counting(tensors, tensor):
        read.append(tensor.numel() * (trainer.step > 0))
        return to_numpy(tensors, tensor)

    monkeypatch.setattr(_tensors.TorchTensors, "to_numpy", counting)
    trainer.fit([torch.ones(1, 4, dtype=torch.long)] * 2, max_epochs=1)
    adapter = 4 * sum(it.numel() for it in model.parameters() if it.requires_grad)
    size = sum(it.stat().st_size for it in (tmp_path / "checkpoints/step-00000002").iterdir())
    assert 4 * adapter < size < 1.1 * 4 * adapter
    assert sum(read) < 10_000  # of 82 million frozen numbers


def test_cross_validation(tmp_path):
    main = importlib.import_module("cross_validation").main
    scores = main(tmp_path, folds=2, epochs=3)
    assert min(scores) > 0.7 and scores[0] != scores[1]
    assert main(tmp_path, folds=2, epochs=3) == scores
    with pytest.raises(CheckpointError, match="folds was 2 and is 3"):
        main(tmp_path, folds=3, epochs=3)
