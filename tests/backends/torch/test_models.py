"""PyTorch's real models: their modes, their batches, and tensors that come and go."""

import collections
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune, rnn
from torch.utils.data import DataLoader, Subset, TensorDataset

from hookcore import CheckpointError, ConfigError
from hookcore.backends.torch import Trainer
from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import On, at_step
from hookcore.hooks import BackwardHook, MetricHook, ModelEmaHook

ONES = [torch.ones(2, 1)] * 4


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def mean_output(model, x):
    return model(x).mean()


def trainer_of(model, *hooks, loss_fn=mean_output, **options):
    return Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, hooks=hooks, **options)


def dropouts_in_training(model, batch, loss_fn=mean_output):
    look = On(
        after_train_iter=lambda _: [it.training for it in model.modules() if type(it) is nn.Dropout]
    )
    trainer_of(model, look, loss_fn=loss_fn).fit([batch], [batch], max_epochs=2)
    assert look.seen[0] == look.seen[1]
    return look.seen[0]


@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_a_loaded_model_under_peft_trains_with_its_dropout(method):
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)).eval()
    config = {
        "lora": peft.LoraConfig(target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }[method]
    ids = torch.ones(2, 3, dtype=torch.long)
    found = dropouts_in_training(
        peft.get_peft_model(base, config), ids, lambda it, x: it(input_ids=x, labels=x).loss
    )
    assert found == [True] * (5 if method == "lora" else 4)


def block():
    return nn.Sequential(nn.Linear(1, 1), nn.Dropout())


def test_what_the_user_has_put_in_evaluation_mode_stays():
    teacher = block().requires_grad_(False).eval()
    model = nn.Sequential(teacher, nn.Dropout().eval(), block())
    assert dropouts_in_training(model, ONES[0]) == [False, False, True]


def backbone():
    layers = nn.Linear(1, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Sequential(nn.Dropout())
    model = nn.Sequential(*layers, nn.Linear(3, 1))
    model[0].unused = nn.Embedding(1, 1)  # it has a from_pretrained too
    return model


def frozen_below_a_head(model):
    model[0].requires_grad_(False)
    model.eval()[1].train()


@pytest.mark.parametrize(
    "choose",
    [lambda it: it[0].eval(), lambda it: it[0].eval()[3].train(), frozen_below_a_head],
)
def test_a_part_in_evaluation_mode_trains_as_in_a_plain_loop(choose):
    def build():
        torch.manual_seed(0)
        choose(model := nn.Sequential(backbone(), block()))
        return model

    data = list(torch.arange(12.0).view(3, 4, 1))
    trainer_of(found := build()).fit(data, data, max_epochs=1)
    optimizer = torch.optim.SGD((wanted := build()).parameters(), 0.1)
    for batch in data:
        optimizer.zero_grad()
        mean_output(wanted, batch).backward()
        optimizer.step()
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_what_loading_has_left_in_evaluation_mode_trains():
    class Pretrained(nn.Sequential):
        from_pretrained = save_pretrained = None

    x, compiled = ONES[0], torch.compile(block().eval(), backend="eager")
    assert dropouts_in_training(block().eval(), x) == dropouts_in_training(compiled, x) == [True]
    assert dropouts_in_training(Pretrained(block()).eval().append(block()), x) == [True] * 2
    teacher = Pretrained(block()).eval().requires_grad_(False)
    model = nn.Sequential(teacher, Pretrained(block()).eval())
    assert dropouts_in_training(model, x) == [False, True]


def test_a_model_in_evaluation_mode_with_a_head_in_training_mode_is_refused_if_that_matters():
    with pytest.raises(ConfigError, match=r"its Dropout is to train. Call model\.train\(\)"):
        dropouts_in_training(block().eval().append(line()), ONES[0])
    assert dropouts_in_training(nn.Sequential(line()).eval().append(block()), ONES[0]) == [True]


def test_a_model_that_manages_its_modes_is_asked_to():
    class Detector(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    assert dropouts_in_training(Detector(block(), block()), ONES[0]) == [False, True]


class Merging(nn.Module):
    """Folds its adapter into the frozen weight for evaluation, as loralib's layers do."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.ones(1), requires_grad=False)
        self.delta, self.merged = nn.Parameter(torch.zeros(1)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.base.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x * (self.base if self.merged else self.base + self.delta)


def test_a_layer_that_merges_for_evaluation_is_averaged():
    model = Merging()
    history = trainer_of(model, ModelEmaHook(0.5)).fit(ONES[:1], ONES[:1], max_epochs=2)
    assert history["val/loss"] == pytest.approx([0.95, 0.875])
    assert [model.base.item(), model.delta.item()] == pytest.approx([1, -0.2])


def test_the_average_blends_complex_weights_and_shares_frozen_ones():
    model = nn.ParameterDict({"z": torch.ones(1, dtype=torch.complex64), "f": torch.ones(1)})
    model["f"].requires_grad_(False)
    ema = ModelEmaHook(0.5)
    trainer_of(model, ema, loss_fn=lambda it, x: it["z"].real.sum()).fit(ONES[:1], max_epochs=1)
    assert ema.weights()["z"].item() == pytest.approx(0.95)
    assert ema.weights()["f"].data_ptr() == model["f"].data_ptr()


def test_tied_weights_are_one_parameter():
    model = nn.Sequential(line(), line())
    model[1].weight = model[0].weight
    trainer = trainer_of(model)
    trainer.set_trainable("1", False)
    assert {name: it.trainable for name, it in trainer.parameters().items()} == {"0.weight": False}


def test_thawing_what_no_optimizer_holds_is_refused():
    model = nn.Sequential(line().requires_grad_(False), line())
    trainer = Trainer(model, torch.optim.SGD(model[1].parameters(), 0.1), mean_output)
    with pytest.raises(ConfigError, match=r"No optimizer holds 0\.weight"):
        trainer.set_trainable("0", True)


class Graphs:
    def __init__(self, losses):
        self.num_graphs, self.nodes, self.loss = len(losses), torch.ones(11, 2), losses.mean()


def packed(losses):
    sequences = [torch.ones(2 if len(losses) > 1 else 18, 1) for _ in losses]
    return rnn.pack_sequence(sequences), losses


@pytest.mark.parametrize(
    ("wrap", "loss_of"),
    [
        (packed, lambda it: it[1].mean()),
        (Graphs, lambda it: it.loss),
        (lambda y: collections.UserDict(y=y, lr=torch.tensor(1.0)), lambda it: it["y"].mean()),
        (
            lambda y: ([torch.ones(3, 2 + at, 4) for at in range(len(y))], list(y)),
            lambda it: torch.stack(it[1]).mean(),
        ),
        (lambda y: (["text"] * len(y), y), lambda it: it[1].mean()),
    ],
)
def test_a_batch_is_weighted_by_its_samples(wrap, loss_of):
    data = [wrap(torch.zeros(3)), wrap(torch.tensor([4.0]))]
    trainer = Trainer(line(), None, lambda _, batch: loss_of(batch))
    assert trainer.evaluate(data) == {"val/loss": 1.0}


def test_containers_move_to_the_device():
    fields = dataclasses.make_dataclass("Fields", ["x", "packed"], frozen=True)
    trainer = Trainer(line(), None, None, device="meta")
    trainer.batches = [fields([np.ones(2)], packed(torch.zeros(3))[0])]
    batch = trainer.batch
    assert (batch.x[0].is_meta, batch.packed.data.is_meta) == (True, True)
    assert batch.packed.batch_sizes.tolist() == [3, 3]


def test_a_mapping_goes_into_the_model_as_keywords():
    [result] = Trainer(line(), None, None).predict([collections.UserDict(input=ONES[0])])
    assert result.tolist() == [[1.0], [1.0]]


def test_sparse_gradients_are_clamped_and_replaced():
    def fit(hook):
        model = nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
        trainer = trainer_of(model, hook, loss_fn=lambda it, ids: it(ids).sum())
        trainer.fit([torch.tensor([0, 0, 1])], max_epochs=1)
        return model.weight.flatten().tolist()

    assert fit(BackwardHook(clip_value=1.5)) == pytest.approx([0.85, 0.9])
    doubles = On(before_update=lambda it: it.map_gradients(lambda _, gradient: gradient * 2))
    assert fit(doubles) == pytest.approx([0.6, 0.8])


def test_values_and_freezing_under_compile(monkeypatch):
    graphs, compile_ = [], torch.compile
    counting = {"backend": lambda graph, _: graphs.append(graph) or graph.forward}
    monkeypatch.setattr(torch, "compile", lambda fn: compile_(fn, **counting))
    model = nn.Sequential(line(), line().requires_grad_(False))
    anneal = On(before_train_iter=lambda it: it.set_value("kl", it.step))

    def loss_fn(model, x, values):
        return (model[0](x) + model[1](x)).mean() * values["kl"]

    trainer = trainer_of(model, anneal, loss_fn=loss_fn, compile=True)
    trainer.fit(ONES, max_epochs=1)
    assert len(graphs) == 1
    trainer.set_trainable("1", True)
    trainer.fit(ONES, max_iters=5)
    assert [it.item() for it in model.parameters()] == pytest.approx([0, 0.6], abs=1e-6)


def resumes_exactly(tmp_path, build, stop=5, end=8, data=lambda: ONES):
    def run(name, limit):
        torch.manual_seed(0)
        ema = ModelEmaHook(0.5)
        trainer = build(ema, work_dir=tmp_path / name)
        trainer.fit(data(), max_iters=limit)
        return trainer.get_weights(), trainer.to_numpy(ema.weights())

    run("broken", stop)
    resumed = run("broken", end)
    equal(resumed, run("unbroken", end))
    return resumed[0]


class Remembering(nn.Linear):
    def forward(self, x):
        if not hasattr(self, "seen"):
            self.register_buffer("seen", torch.zeros(0))
        self.seen = torch.cat([self.seen, self.weight.detach()[0]])
        return super().forward(x) * self.seen.mean()


def test_a_buffer_that_appears_and_grows_is_resumed(tmp_path):
    weights = resumes_exactly(tmp_path, lambda ema, **it: trainer_of(Remembering(1, 1), ema, **it))
    assert weights["seen"].shape == (8,)


def grow(trainer):
    trainer.model.append(line())
    trainer.optimizer.add_param_group({"params": trainer.model[-1].parameters(), "lr": 0.01})


def cut(trainer):
    prune.l1_unstructured(trainer.model[0], "weight", 0)


@pytest.mark.parametrize("change", [grow, cut])
def test_parameters_that_a_hook_changes_are_resumed_once_it_has_made_them(tmp_path, change):
    def build(ema, again=True, **options):
        hooks = [at_step(2, change), *[On(after_resume=change)] * again]
        model = nn.Sequential(line())
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        return Trainer(model, optimizer, mean_output, hooks=[ema, *hooks], **options)

    assert len(resumes_exactly(tmp_path, build)) == 2
    with pytest.raises(CheckpointError, match=r"changed its model's parameters.*after_resume"):
        build(ModelEmaHook(), False, work_dir=tmp_path / "broken").fit(ONES, max_iters=9)


def test_a_layer_that_a_hook_thaws_and_adds_to_the_optimizer_is_resumed(tmp_path):
    def thaw(trainer):
        trainer.model[0].requires_grad_(True)
        trainer.optimizer.add_param_group({"params": trainer.model[0].parameters(), "lr": 0.01})

    def build(ema, **options):
        model = nn.Sequential(line().requires_grad_(False), line())
        optimizer = torch.optim.Adam(model[1].parameters(), 0.1)
        return Trainer(model, optimizer, mean_output, hooks=[ema, at_step(2, thaw)], **options)

    assert resumes_exactly(tmp_path, build)["0.weight"] < 1


class Noise:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self, x):
        return x + float(self.draw())


class Augmented:
    def __init__(self, *transforms):
        self.pipeline = {"train": list(transforms)}

    def __len__(self):
        return 6

    def __getitem__(self, index):
        x = torch.ones(1)
        for transform in self.pipeline["train"]:
            x = transform(x)
        return x


@pytest.mark.parametrize("workers", [0, 1])
def test_generators_in_transforms_closures_and_collate_functions_are_resumed(tmp_path, workers):
    def data():
        own, mixing = torch.Generator().manual_seed(1), np.random.default_rng(2)
        transforms = Noise(random.Random(3).random), lambda x: x + torch.rand(1, generator=own)
        return DataLoader(
            Augmented(*transforms),
            2,
            collate_fn=lambda items: torch.stack(items) * mixing.random(),
            num_workers=workers,
        )

    resumes_exactly(tmp_path, lambda ema, **it: trainer_of(line(), ema, **it), 4, 7, data)


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor([self.epoch + 1.0])


def test_persistent_workers_resume_with_the_epoch_that_they_started_in(tmp_path):
    weights = resumes_exactly(
        tmp_path,
        lambda ema, **it: trainer_of(line(), ema, **it),
        2,
        6,
        lambda: DataLoader(ByEpoch(), num_workers=1, persistent_workers=True),
    )
    assert weights["weight"].item() == pytest.approx(0.4)  # as in a plain loop


WHOLE = TensorDataset(torch.arange(8.0)[:, None])


@dataclasses.dataclass
class InTurn:
    indices: torch.Tensor

    def __iter__(self):
        return iter(self.indices.tolist())


@pytest.mark.parametrize(
    "fold",
    [
        lambda k: DataLoader(torch.full((8, 1), k + 1.0), 2),
        lambda k: DataLoader([torch.tensor([k + 1.0])] * 8, 2),
        lambda k: DataLoader(Subset(WHOLE, [it for it in range(8) if it != k]), 2),
        lambda k: DataLoader(WHOLE, 2, sampler=torch.utils.data.SubsetRandomSampler([k, 7])),
        lambda k: DataLoader(WHOLE, batch_sampler=[[k], [7]]),
        lambda k: DataLoader(WHOLE, 2, sampler=range(k, k + 2)),
        lambda k: DataLoader(WHOLE, 2, sampler=InTurn(torch.tensor([k, 7]))),
    ],
)
def test_the_next_fold_is_told_from_the_last(tmp_path, fold):
    def fit(k):
        loss_fn = lambda model, batch: model(batch[0]).mean()  # noqa: E731
        trainer_of(line(), loss_fn=loss_fn, work_dir=tmp_path).fit(fold(k), max_epochs=1)

    fit(0)
    fit(0)
    with pytest.raises(CheckpointError, match="the training data is other data"):
        fit(1)


def test_a_finished_run_says_that_it_made_no_update(tmp_path, caplog):
    for _ in range(2):
        trainer_of(line(), work_dir=tmp_path).fit(DataLoader(ByEpoch()), max_epochs=1)
    [message] = [it.getMessage() for it in caplog.records if it.levelname == "WARNING"]
    assert "no update" in message


def test_metric_objects_of_each_library():
    import paddle
    import torchmetrics
    from flax import nnx
    from sklearn.metrics import roc_auc_score

    y, logits = (
        torch.tensor([0, 1, 1, 0, 1]),
        torch.tensor([[2.0, 0], [0, 1], [3, 1], [1, 0], [0, 5]]),
    )
    f1 = torchmetrics.F1Score("binary")
    hooks = [
        MetricHook(roc_auc_score, ("y", "score"), name="auc"),
        MetricHook(torchmetrics.MetricCollection({"f1": f1}), ("guess", "y"), name="set"),
        MetricHook(paddle.metric.Accuracy(), ("logits", "y"), name="paddle"),
        MetricHook(nnx.metrics.Accuracy(), ("logits", "y"), name="nnx"),
    ]

    def eval_fn(model, batch):
        logits, y = batch
        return {
            "y": y,
            "logits": logits,
            "score": logits[:, 1] - logits[:, 0],
            "guess": logits.argmax(1),
        }

    trainer = Trainer(line(), None, eval_fn, hooks=hooks)
    data = list(zip(logits.split(2), y.split(2), strict=True))
    wanted = {"val/auc": 4.5 / 6, "val/set/f1": 0.8, "val/paddle": 0.8, "val/nnx": 0.8}
    assert trainer.evaluate(copy.deepcopy(data)) == trainer.evaluate(data) == pytest.approx(wanted)
