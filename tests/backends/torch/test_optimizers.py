"""The optimizers and schedulers that people use, resumed, against a plain loop."""

import collections
import itertools

import pytest
import schedulefree
import torch
from torch import nn
from torch.optim import lr_scheduler

from hookcore import CheckpointError, ConfigError
from hookcore.backends.torch import Trainer
from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import On
from hookcore.hooks import BackwardHook, LrHook

DATA = list(torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0)))


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).to(dtype)


def loss_fn(model, x):
    return (model(x.to(model[0].weight.dtype)) - 1).square().mean()


class Master(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.001})

    @torch.no_grad()
    def step(self):
        for it in self.param_groups[0]["params"]:
            copy = self.state[it].setdefault("master", it.float())
            it.copy_(copy.sub_(it.grad, alpha=self.param_groups[0]["lr"]))


class Lookahead(torch.optim.Optimizer):
    """Its count and slow weights are in no `state_dict`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0
        self.state = collections.defaultdict(dict)
        self.defaults, self.zero_grad = inner.defaults, inner.zero_grad

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for it in self.param_groups[0]["params"] * (self.count % 3 == 0):
            it.copy_(self.state[it].setdefault("slow", it.clone()).lerp_(it, 0.5))


class ById(Lookahead):
    def state_dict(self):
        return {"slow": {id(key): it for key, it in self.state.items()}}


class Sam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9)
        self.param_groups = self.base.param_groups

    def first_step(self):
        for it in self.param_groups[0]["params"]:
            self.state[it]["before"] = it.clone()
            it.add_(it.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def step(self, closure=None):
        self.first_step()
        torch.enable_grad()(closure)()
        for it in self.param_groups[0]["params"]:
            it.copy_(self.state[it]["before"])
        self.base.step()


class Homemade:
    def __init__(self, optimizer):
        self.optimizer, self.curve, self.t = optimizer, lambda t: 0.1 / (1 + t), 0

    def step(self):
        self.t += 1
        self.optimizer.param_groups[0]["lr"] = self.curve(self.t)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Counted(Homemade):
    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = self.curve(epoch)


class Forgetful(Homemade):
    def state_dict(self):
        return {}


class Chained(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.after = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2)
        super().__init__(optimizer)

    def get_lr(self):
        self.after.step()
        return self.after.get_last_lr()


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.1)


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.8)


def muon(model):
    matrices, biases = ([it for it in model.parameters() if it.ndim == n] for n in (2, 1))
    return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(biases, 0.01)]


CASES = {
    "master copy": (lambda it: Master(it.parameters()), None, torch.bfloat16),
    "nadam in bf16": (lambda it: torch.optim.NAdam(it.parameters()), None, torch.bfloat16),
    "lookahead": (lambda it: Lookahead(adam(it)), lambda it: Homemade(it), None),
    "state by id": (lambda it: ById(adam(it)), None, None),
    "sam": (lambda it: Sam(it.parameters()), halving, None),
    "lbfgs": (
        lambda it: torch.optim.LBFGS(it.parameters(), 0.1, 3, line_search_fn="strong_wolfe"),
        None,
        None,
    ),
    "muon beside adamw": (muon, halving, None),
    "schedule-free": (lambda it: schedulefree.AdamWScheduleFree(it.parameters(), 0.1), None, None),
    "schedule-free closure": (
        lambda it: schedulefree.SGDScheduleFreeClosure(it.parameters(), 0.1),
        None,
        None,
    ),
    "schedule-free wrapper": (
        lambda it: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(it.parameters(), 0.1)),
        None,
        None,
    ),
    "one cycle": (adam, lambda it: lr_scheduler.OneCycleLR(it, 0.1, 13), None),
    **{kind.__name__: (adam, kind, None) for kind in (Homemade, Counted, Forgetful, Chained)},
}


def build(case):
    make_optimizer, make_scheduler, dtype = CASES[case]
    model = network(dtype or torch.float32)
    optimizers = make_optimizer(model)
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    return model, optimizers, [make_scheduler(it) for it in optimizers if make_scheduler]


def plain_loop(case):
    model, optimizers, schedulers = build(case)
    getattr(optimizers[0], "train", int)()
    for count, x in enumerate(DATA * 3, 1):

        def closure(x=x):
            model.zero_grad()
            (loss := loss_fn(model, x)).backward()
            return loss

        closure()
        for it in optimizers:
            it.step(closure) if case in ("sam", "lbfgs", "schedule-free closure") else it.step()
        for it in schedulers:
            it.step(count) if case == "Counted" else it.step()
    getattr(optimizers[0], "eval", int)()
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_is_the_plain_loop(case, tmp_path):
    for limit in (4, 7, 12):
        model, optimizers, schedulers = build(case)
        hooks = (
            [LrHook(scheduler=schedulers if schedulers[1:] else schedulers[0])]
            if schedulers
            else []
        )
        optimizer = optimizers if optimizers[1:] else optimizers[0]
        trainer = Trainer(model, optimizer, loss_fn, hooks=hooks, work_dir=tmp_path)
        history = trainer.fit(DATA, DATA[:1], max_iters=limit)
    wanted = plain_loop(case)
    equal(trainer.get_weights(), trainer.to_numpy(dict(wanted.state_dict())))
    assert history["val/loss"][-1] == pytest.approx(loss_fn(wanted, DATA[0]).item())
    (other := Trainer(network(model[0].weight.dtype), None, None)).load_weights(tmp_path)
    equal(other.get_weights(), trainer.get_weights())


def test_a_closure_covers_the_whole_window_and_the_hooks_edits():
    def fit(data, *hooks):
        model = network()
        optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
        Trainer(model, optimizer, loss_fn, hooks=hooks).fit(data, max_epochs=1)
        return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()

    assert fit(DATA, BackwardHook(4)) == pytest.approx(fit([torch.cat(DATA)]), abs=1e-5)
    masks = On(before_update=lambda it: it.map_gradients(lambda _, g: g * 0, "0.weight"))
    assert fit(DATA, masks)[:6] == network()[0].weight.flatten().tolist()


def line_trainer(*hooks, work_dir=None, **options):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.1, **options})
    return Trainer(model, optimizer, lambda it, x: it(x).mean(), hooks=hooks, work_dir=work_dir)


ONES = [torch.ones(2, 1)] * 4


def test_new_settings_are_used_and_named(tmp_path, caplog):
    line_trainer(work_dir=tmp_path).fit(ONES, max_iters=1)
    trainer = line_trainer(work_dir=tmp_path, weight_decay=0.5)
    trainer.fit(ONES, max_iters=2)
    assert "weight_decay was 0 and is 0.5" in caplog.text
    assert trainer.model.weight.item() == pytest.approx(0.755)
    trainer.optimizer.param_groups[0].update(weight_decay=0, lr=0.5)
    trainer.fit(ONES, max_iters=3)
    assert trainer.model.weight.item() == pytest.approx(0.255)


def test_a_tensor_rate_stays_the_same_tensor(tmp_path):
    line_trainer(work_dir=tmp_path, lr=torch.tensor(0.1)).fit(ONES, max_iters=1)
    rate = torch.tensor(0.1)
    trainer = line_trainer(LrHook(base_lr=0.5), work_dir=tmp_path, lr=rate)
    trainer.fit(ONES, max_iters=2)
    assert rate.item() == 0.5


@pytest.mark.parametrize(
    ("curve", "message"),
    [(lambda t: min(1, t / 2), "rate stays at 0"), (lambda t: 0.5**t, "Nothing steps.*LambdaLR")],
)
def test_a_scheduler_that_nothing_steps_is_refused(curve, message):
    trainer = line_trainer()
    scheduler = lr_scheduler.LambdaLR(trainer.optimizer, curve)
    with pytest.raises(ConfigError, match=message):
        trainer.fit(ONES, max_epochs=3)
    assert scheduler.last_epoch == 0


def test_what_cannot_work_is_said_before_the_first_update(tmp_path):
    class Cycling(Forgetful):
        def __init__(self, optimizer):
            super().__init__(optimizer)
            self.rates = (itertools.cycle([0.1, 0.2]),)  # where nothing can count its steps

    class Plateau(Homemade):
        def step(self, metrics): ...

    def trainer_with(kind):
        optimizer = adam(model := network())
        hooks = [LrHook(scheduler=kind(optimizer))]
        return Trainer(model, optimizer, loss_fn, hooks=hooks, work_dir=tmp_path)

    with pytest.raises(CheckpointError, match="iterator in rates"):
        trainer_with(Cycling)
    with pytest.raises(ConfigError, match="steps with a metric"):
        trainer_with(Plateau)
    trainer = line_trainer(work_dir=tmp_path)
    trainer.optimizer.param_groups[0]["rule"] = abs
    with pytest.raises(CheckpointError, match="rule"):
        trainer.fit(ONES, max_epochs=1)
    assert trainer.step == 0
    with pytest.raises(ConfigError, match="Two of the optimizers hold"):
        Trainer(model := network(), [adam(model), adam(model)], loss_fn)


def test_an_optimizers_state_is_found_at_any_depth(tmp_path):
    class Link:
        def __init__(self, depth):
            self.inner = Link(depth - 1) if depth else [[[[[[[[0]]]]]]]]

    class Counting(torch.optim.SGD):
        """The n-th update is n times the gradient."""

        def step(self):
            count = self.chain
            while not (isinstance(count, list) and isinstance(count[0], int)):
                count = count.inner if isinstance(count, Link) else count[0]
            count[0] += 1
            [weight] = self.param_groups[0]["params"]
            weight.data -= count[0] * weight.grad

    for limit in (2, 4):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = Counting(model.parameters(), 1.0)
        optimizer.chain = Link(10)
        trainer = Trainer(model, optimizer, lambda it, x: it(x).mean(), work_dir=tmp_path)
        trainer.fit(ONES, max_iters=limit)
    assert model.weight.item() == -(1 + 2 + 3 + 4)
