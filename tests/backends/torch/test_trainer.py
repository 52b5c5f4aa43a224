import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from hookcore import ArrayLoader, ConfigError, schedules
from hookcore.backends.torch import Trainer, _private
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, at_step, layers, rows, samples, squared_error
from hookcore.conformance._replay import check_data_resumes
from hookcore.hooks import BackwardHook, LrHook, ModelEmaHook

kit = load_kit("torch")


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr)


def test_objects_that_do_not_belong_are_refused():
    model = nn.Linear(4, 2)
    with pytest.raises(ConfigError, match="none of the model's parameters"):
        Trainer(model, sgd(nn.Linear(4, 2)), squared_error)
    with pytest.raises(ConfigError, match=r"hookcore\.backends\.paddle"):
        Trainer(load_kit("paddle").dot([0.0]), sgd(model), squared_error)
    with pytest.raises(ConfigError, match=r"hookcore\.backends\.jax"):
        Trainer(load_kit("jax").dot([0.0]), sgd(model), squared_error)
    with pytest.raises(ConfigError, match="lazy"):
        Trainer(nn.LazyLinear(2), None, squared_error)
    with pytest.raises(ConfigError, match=r"closure.*fp16"):
        Trainer(model, torch.optim.LBFGS(model.parameters()), squared_error, precision="fp16")
    for kind, message in (("StepLR", "another optimizer"), ("ReduceLROnPlateau", "OnPlateauHook")):
        scheduler = getattr(torch.optim.lr_scheduler, kind)(sgd(model), *[1] * (kind == "StepLR"))
        with pytest.raises(ConfigError, match=message):
            Trainer(model, sgd(model), squared_error, hooks=[LrHook(scheduler=scheduler)])


def test_a_detached_loss_is_explained():
    model = nn.Linear(4, 2)
    trainer = Trainer(model, sgd(model), lambda *it: squared_error(*it).detach())
    with pytest.raises(ConfigError, match="no gradient"):
        trainer.fit([samples(2)], max_epochs=1)


def test_a_shuffled_loader_with_dropout_equals_the_plain_loop_bit_for_bit():
    model = kit.mlp(layers(4, 8, 2), dropout=0.5)
    plain, dataset = copy.deepcopy(model), list(zip(*samples(10), strict=True))
    optimizer = torch.optim.AdamW(plain.parameters())
    torch.manual_seed(3)
    for _ in range(3):
        for batch in DataLoader(dataset, 4, shuffle=True):
            optimizer.zero_grad()
            squared_error(plain, batch).backward()
            optimizer.step()
    trainer = Trainer(model, torch.optim.AdamW(model.parameters()), squared_error, seed=3)
    trainer.fit(DataLoader(dataset, 4, shuffle=True), max_epochs=3)
    equal(trainer.get_weights(), trainer.to_numpy(dict(plain.state_dict())))


def test_groups_keep_their_ratio_and_the_optimizer_gets_its_rates_back():
    model = nn.Linear(4, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.01}]
    optimizer = torch.optim.SGD(groups, 0.1)
    seen = On(after_train_iter=lambda _: [group["lr"] for group in optimizer.param_groups])
    by_hand = at_step(2, lambda _: optimizer.param_groups[0].update(lr=0.2))
    hooks = [LrHook(factor=schedules.step(1, 0.5)), seen, by_hand]
    Trainer(model, optimizer, squared_error, hooks=hooks).fit([samples(2)] * 3, max_epochs=1)
    close(seen.seen, [[0.1, 0.01], [0.05, 0.005], [0.1, 0.0025]])
    close([group["lr"] for group in optimizer.param_groups], [0.4, 0.01])


def test_a_fused_optimizer_sees_unscaled_gradients():
    model = kit.dot([0.0, 0.0])
    optimizer = torch.optim.SGD(model.parameters(), 1.0, fused=True)
    hooks = [BackwardHook(clip_norm=1, loss_scale=1024)]
    trainer = Trainer(model, optimizer, lambda m, x: m(x).mean(), hooks=hooks, precision="fp16")
    trainer.fit([np.array([[3.0, 4.0]])], max_epochs=1)
    close(trainer.get_weights()["w"], [-0.6, -0.8])


def test_sparse_gradients_accumulate_and_clip():
    model = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    hooks = [BackwardHook(accumulate=2, clip_norm=0.5)]
    trainer = Trainer(model, sgd(model, 1.0), lambda m, ids: m(ids).mean(), hooks=hooks)
    trainer.fit([np.array([1]), np.array([1, 1])], max_epochs=1)
    close(trainer.get_weights()["weight"], [[0], [-0.5], [0]])


def test_a_logged_parameter_keeps_its_value_of_that_step():
    model = kit.dot([0.0])
    trainer = Trainer(model, sgd(model, 1.0), lambda m, x: {"loss": m.w[0], "w": m.w[0]})
    close(trainer.fit(rows(1, 1, 1), max_epochs=1), {"train/loss": [-1], "train/w": [-1]})
    trainer = Trainer(model, sgd(model, 1.0), lambda m, x: m.w[0])
    close(trainer.fit(rows(1, 1, 1), max_epochs=1), {"train/loss": [-4]})


def test_the_average_of_bf16_weights_is_float32():
    model, ema = kit.dot([1.0]).bfloat16(), ModelEmaHook(0.999)
    trainer = Trainer(model, sgd(model, 1.0), lambda m, x: m(x).mean(), hooks=[ema])
    trainer.fit(rows(-1), max_epochs=1)
    close(trainer.to_numpy(ema.weights()), {"w": [1.001]})


def test_a_step_of_ones_own_with_a_closure():
    def step_fn(trainer):
        def closure():
            optimizer.zero_grad()
            loss = ((model(trainer.batch) - 3) ** 2).mean()
            loss.backward()
            return loss

        return optimizer.step(closure)

    model = kit.dot([0.0])
    optimizer = torch.optim.LBFGS(model.parameters())
    history = Trainer(model, optimizer, None, step_fn=step_fn).fit(rows(1), max_epochs=2)
    close(history["train/loss"], [9, 0])


def test_many_numbers_are_read_in_one_transfer_as_on_a_gpu():
    tensors = Trainer(nn.Linear(1, 1), None, None)._engine.tensors
    numbers = [
        [2, torch.tensor(0.5)],
        torch.tensor([3.0, 4.0]),
        [torch.tensor(7), torch.tensor(True)],
    ]
    assert tensors.read_in_bulk(numbers) == [[2, 0.5], [3, 4], [7, 1]] == tensors.read(numbers)


class Augmented:
    def __init__(self):
        self.generator = np.random.default_rng(1)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([index + (torch.rand(()) + self.generator.random()) / 3 + self.offset])

    offset = 0


def set_offset(worker):
    get_worker_info().dataset.offset = 10


class Counting(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield torch.tensor([self.position - 1.0])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class GloballyRandom:
    """A sampler that goes on drawing while training draws too."""

    def __iter__(self):
        left = list(range(4))
        while left:
            yield left.pop(np.random.randint(len(left)))


LOADERS = {
    "in order": lambda: DataLoader(Augmented(), 3),
    "own generator": lambda: DataLoader(
        Augmented(), 2, shuffle=True, generator=torch.Generator().manual_seed(0)
    ),
    "persistent workers": lambda: DataLoader(
        Augmented(), 2, True, num_workers=2, persistent_workers=True, worker_init_fn=set_offset
    ),
    "custom sampler": lambda: DataLoader(Augmented(), 1, sampler=GloballyRandom()),
    "stateful with workers": lambda: StatefulDataLoader(Augmented(), 2, True, num_workers=1),
    "stateful stream": lambda: StatefulDataLoader(Counting(), 2),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loaders_resume_from_every_boundary(name, tmp_path):
    seen = check_data_resumes(kit, tmp_path, LOADERS[name])
    offset = 10 if name == "persistent workers" else 0
    assert sorted(int(it) - offset for it in seen) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_compile_keeps_the_keys_and_does_not_recompile_for_a_rate(tmp_path, monkeypatch):
    graphs, compile_for_real = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda fn: compile_for_real(fn, backend=counting))
    results = []
    for name, options in {"plain": {}, "compiled": {"compile": True}, "wrapped": {}}.items():
        model = kit.mlp(layers(4, 8, 2))
        model = compile_for_real(model, backend="eager") if name == "wrapped" else model
        hooks = [LrHook(factor=schedules.linear())]
        trainer = Trainer(
            model, sgd(model), squared_error, hooks=hooks, work_dir=tmp_path / name, **options
        )
        trainer.fit(ArrayLoader(samples(16), 4), max_epochs=1)
        results.append(kit.read_weights(tmp_path / name / "checkpoints" / "step-00000004"))
    assert len(graphs) == 1
    equal(results[1:], [results[0]] * 2)


def test_the_private_functions_do_what_we_need():
    model = nn.Sequential(torch.compile(nn.Linear(1, 1, bias=False), backend="eager"))
    assert list(map(_private.without_compile_prefix, model.state_dict())) == ["0.weight"]
    assert type(_private.uncompiled(model[0])) is nn.Linear
    values = [torch.tensor([1.0])]
    _private.lerp_all_(values, [torch.tensor([3.0])], 0.25)
    _private.multiply_all_(values, torch.tensor(2.0))
    assert values[0].item() == 3
    twice = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)
    assert [it.tolist() for it in _private.entries_of(twice)] == [[[1, 1]], [2, 3]]
