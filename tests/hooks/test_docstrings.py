"""The example in each built-in hook's docstring runs, and docs/hooks.md is current."""

import inspect
import re
import runpy
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import hookcore.hooks
from hookcore import HOOKS
from hookcore.backends.torch import Trainer
from hookcore.conformance import all_scenarios
from hookcore.conformance._tracked import offline_trackers

DOCS = Path(__file__).parents[2] / "docs"
BUILT_IN = {name: getattr(hookcore.hooks, name) for name in hookcore.hooks.__all__}
NEEDS = {
    "MlflowHook": "mlflow",
    "OptunaHook": "optuna",
    "SystemStatsHook": "psutil",
    "TensorboardLogHook": "tensorboard",
    "VisualDLHook": "visualdl",
    "WandbHook": "wandb",
}
WRITES = {
    "CheckpointHook": "runs/a/checkpoints/*",
    "CsvLogHook": "runs/a/metrics.csv",
    "FingerprintHook": "runs/a/fingerprints.jsonl",
    "GenerateHook": "runs/a/train_probe/step-*",
    "LogHook": "runs/a/metrics.jsonl",
    "MlflowHook": "runs/a/mlflow.db",
    "ModelEmaHook": "ema.safetensors",
    "PredictionWriterHook": "predictions/done.json",
    "ProbeDataHook": "runs/a/val_probe/step-*/meta.json",
    "ProfilerHook": "runs/a/profile/step-5/*",
    "SafetensorsHook": "runs/a/safetensors/step-*.safetensors",
    "SavePretrainedHook": "runs/a/pretrained/model.pt",
    "SwaHook": "runs/a/swa.safetensors",
    "TensorboardLogHook": "runs/a/tensorboard/*",
    "ValLossHook": "runs/a/val_loss/history.json",
    "VisualDLHook": "runs/a/visualdl/*",
    "WandbHook": "runs/a/wandb/offline-run-*",
}


class Model(torch.nn.Module):
    """A classifier that also has the two methods of a Hugging Face model that hooks call."""

    def __init__(self):
        super().__init__()
        self.backbone, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.backbone(x).tanh())

    def generate(self, input_ids, max_new_tokens):
        return torch.cat([input_ids, input_ids[:, -1:].repeat(1, max_new_tokens)], 1)

    def save_pretrained(self, folder):
        torch.save(self.state_dict(), Path(folder, "model.pt"))


class Tokenizer:
    def __call__(self, text, return_tensors):
        return {"input_ids": torch.tensor([list(text.encode())])}

    def decode(self, ids, skip_special_tokens):
        return bytes(ids).decode()

    def save_pretrained(self, folder):
        Path(folder, "tokenizer.json").write_text("{}")


def build(lr):
    model = Model()
    return model, torch.optim.SGD(model.parameters(), lr)


def loss_fn(model, batch):
    logits, labels = model(batch[0]), batch[1]
    loss = torch.nn.functional.cross_entropy(logits, labels)
    return {"loss": loss, "logits": logits, "labels": labels}


def loader(samples):
    x = torch.randn(samples, 4)
    return DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), batch_size=8)


def example_of(kind):
    found = re.search(r"(?ms)^Example:\n    ```python\n(.*?)^    ```", inspect.getdoc(kind))
    assert kind.__doc__ and found, f"{kind.__name__}'s docstring has no example."
    return textwrap.dedent(found[1])


@pytest.mark.filterwarnings("error::hookcore.HookcoreWarning")
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_example_runs(name, tmp_path, monkeypatch):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    trainers = []

    def noted_trainer(*arguments, **options):
        trainers.append(Trainer(*arguments, **options))
        return trainers[-1]

    model, optimizer = build(lr=0.1)
    given = {"model": model, "optimizer": optimizer, "loss_fn": loss_fn, "build": build}
    given |= {"train_loader": loader(32), "val_loader": loader(16), "tokenizer": Tokenizer()}
    with offline_trackers(tmp_path):
        exec(example_of(BUILT_IN[name]), {**BUILT_IN, **given, "Trainer": noted_trainer})
    assert any(isinstance(hook, BUILT_IN[name]) for hook in trainers[-1].hooks)
    assert trainers[-1].step > 0 or name == "PredictionWriterHook"
    assert name not in WRITES or list(tmp_path.glob(WRITES[name]))


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"LoggerHook"}))
def test_the_example_stays_out_of_the_template(name):
    assert not re.search(r"Example|```|Trainer\(model", HOOKS.template(name))


@pytest.fixture(scope="module")
def maker():
    return runpy.run_path(str(DOCS / "make_hooks.py"))


def test_the_page_of_hooks_is_current(maker):
    page = (DOCS / "hooks.md").read_text()
    assert page == maker["current_page"](), "Run python docs/make_hooks.py."
    assert all(f"| `{name}` |" in page for name in BUILT_IN)


def test_a_hook_works_only_where_a_scenario_that_runs_it_passes(maker):
    def verdict(name, loop, column):
        return maker["verdict"](BUILT_IN[name], loop, {} if column is None else {loop: column})

    own = [it.name for it in all_scenarios() if it.group == "pruning"]
    assert own[0] == "pruning.reports_and_prunes"
    assert verdict("OptunaHook", "torch", {}) == ("works", "")
    assert verdict("OptunaHook", "torch", None) == ("not tested", "")
    for status in ("refused", "not applicable", "not tested"):
        everything = [it.name for it in all_scenarios()]
        assert verdict("OptunaHook", "torch", {status: {"Why.": everything}}) == (status, "Why.")
    assert verdict("OptunaHook", "torch", {"refused": {"Why.": own[1:]}}) == ("works", "")
    # A host's kit gives gradient accumulation to the host, and never runs this hook.
    assert verdict("BackwardHook", "lightning", {}) == ("not applicable", "")
