"""Edits of a script that only one framework can have, against plain loops."""

import argparse
import enum
import itertools
import logging
import math
from functools import partial

import numpy as np
import pytest

from hookcore import CheckpointError
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import On, at_step, contents_of, mean_output, ones, w_of
from hookcore.hooks import CheckpointHook, LrHook

eager = pytest.mark.parametrize("backend", ["torch", "paddle"])


def decaying(kit, model, decay):
    if kit.name == "torch":
        import torch

        return torch.optim.SGD(model.parameters(), 0.1, weight_decay=decay)
    if kit.name == "paddle":
        import paddle

        return paddle.optimizer.SGD(0.1, model.parameters(), weight_decay=decay)
    import optax

    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(0.1))


def test_a_new_weight_decay_counts_or_is_refused(kit, tmp_path, caplog):
    def fit(decay, limit):
        model = kit.dot([1.0])
        trainer = kit.trainer(model, decaying(kit, model, decay), mean_output, work_dir=tmp_path)
        trainer.fit(ones(1), max_epochs=limit)
        return w_of(trainer)

    first = 1 - 0.1 * (1 + 0.01)
    assert fit(0.01, 1) == pytest.approx(first)
    with pytest.raises(CheckpointError, match=r"weight_decay was 0.01 and is 0.5.*No update"):
        fit(0.5, 1)
    with caplog.at_level(logging.INFO, "hookcore"):
        assert [fit(0.5, 2), fit(0.5, 2)] == pytest.approx([first - 0.1 * (1 + 0.5 * first)] * 2)
    assert sum("weight_decay was 0.01 and is 0.5" in it for it in caplog.messages) == 1


def rates(backend, work_dir, make_scheduler, limit, *hooks):
    kit, seen = load_kit(backend), On(after_train_iter=lambda it: it.lr)
    model = kit.dot([0.0])
    optimizer = kit.optimizer(model, "momentum", 0.05)
    hooks = [LrHook(scheduler=make_scheduler(optimizer)), seen, *hooks]
    trainer = kit.trainer(model, optimizer, mean_output, hooks=hooks, work_dir=work_dir)
    trainer.fit(ones(20), max_iters=limit)
    return seen.seen


def cosine(backend, length, optimizer):
    if backend == "torch":
        import torch

        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    if backend == "paddle":
        import paddle

        return paddle.optimizer.lr.CosineAnnealingDecay(0.05, length)
    import optax

    return optax.cosine_decay_schedule(0.05, length)


def test_a_longer_cosine_counts(kit, tmp_path):
    rates(kit.name, tmp_path, partial(cosine, kit.name, 4), 4)
    with pytest.raises(CheckpointError, match=r"scheduler's.*No update"):
        rates(kit.name, tmp_path, partial(cosine, kit.name, 8), 4)
    found = [
        it for n in (6, 8, 8) for it in rates(kit.name, tmp_path, partial(cosine, kit.name, 8), n)
    ]
    wanted = [0.025 * (1 + math.cos(math.pi * t / 8)) for t in range(4, 8)]
    assert found == pytest.approx(wanted, rel=1e-5)


def exponential(backend, optimizer):
    if backend == "torch":
        import torch

        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 0.5**t)
    if backend == "paddle":
        import paddle

        return paddle.optimizer.lr.ExponentialDecay(0.05, 0.5)
    import optax

    return optax.exponential_decay(0.05, 1, 0.5)


def test_another_scheduler_or_none_counts(kit, tmp_path):
    rates(kit.name, tmp_path, partial(cosine, kit.name, 8), 4)
    with pytest.raises(CheckpointError, match=r"scheduler's.*No update"):
        rates(kit.name, tmp_path, partial(exponential, kit.name), 4)
    halved = rates(kit.name, tmp_path, partial(exponential, kit.name), 6)
    back = rates(kit.name, tmp_path, partial(cosine, kit.name, 8), 7)
    constant = rates(kit.name, tmp_path, lambda _: None, 8)
    wanted = [0.05 / 2**4, 0.05 / 2**5, 0.025 * (1 + math.cos(math.pi * 6 / 8)), 0.05]
    assert halved + back + constant == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "option", "state"),
    [
        ("AdamW", {"amsgrad": True}, "max_exp_avg_sq"),
        ("RMSprop", {"momentum": 0.5}, "momentum_buffer"),
        ("RMSprop", {"centered": True}, "grad_avg"),
    ],
)
def test_a_new_setting_starts_its_state_at_zero(kind, option, state, tmp_path):
    import torch

    kit, build = load_kit("torch"), getattr(torch.optim, kind)
    plain = torch.nn.Parameter(torch.ones(1))
    plain.grad, optimizer = torch.ones(1), build([plain], 0.1)
    optimizer.step()
    optimizer.param_groups[0].update(option)
    optimizer.state[plain][state] = torch.zeros(1)
    optimizer.step()
    for limit, own in ((1, {}), (2, option)):
        model = kit.dot([1.0])
        optimizer = build(model.parameters(), 0.1, **own)
        (trainer := kit.trainer(model, optimizer, mean_output, work_dir=tmp_path)).fit(
            ones(1), max_epochs=limit
        )
    assert w_of(trainer) == pytest.approx(plain.item())


def torch_schedulers():
    from torch.optim import lr_scheduler as stock

    def chained(it, n):
        parts = [stock.LinearLR(it, 0.1, total_iters=n // 5), stock.StepLR(it, 2, 5 / n)]
        return stock.SequentialLR(it, parts, [n // 5])

    return {
        "one cycle": lambda it, n: stock.OneCycleLR(it, 1 / n, total_steps=n),
        "lambda": lambda it, n: stock.LambdaLR(it, lambda t: 1 - t / n),
        "multiplicative": lambda it, n: stock.MultiplicativeLR(it, lambda t: 1 - 1 / n),
        "restarts": lambda it, n: stock.CosineAnnealingWarmRestarts(it, n // 5, 2),
        "milestones": lambda it, n: stock.MultiStepLR(it, [n // 5, n // 2]),
        "sequence": chained,
    }


@pytest.mark.parametrize(
    "name", ["one cycle", "lambda", "multiplicative", "restarts", "milestones", "sequence"]
)
def test_torchs_schedulers_follow_the_new_script(name, tmp_path):
    make, kit = torch_schedulers()[name], load_kit("torch")
    optimizer, wanted = kit.optimizer(kit.dot([0.0]), "momentum", 0.05), []
    scheduler = make(optimizer, 20)
    for _ in range(12):
        wanted.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    rates("torch", tmp_path, partial(make, n=10), 7)
    found = [it for n in (9, 12) for it in rates("torch", tmp_path, partial(make, n=20), n)]
    assert found == pytest.approx(wanted[7:])


def own_scheduler(backend, optimizer, rate_at, **attributes):
    """`rate_at(scheduler)` is called once for each step."""
    if backend == "paddle":
        import paddle

        class Own(paddle.optimizer.lr.LRScheduler):
            def __init__(self):
                vars(self).update(attributes)
                super().__init__(0.05)

            def get_lr(self):
                return rate_at(self)

        return Own()
    import torch

    class Own(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self):
            vars(self).update(attributes)
            super().__init__(optimizer)

        def get_lr(self):
            return [rate_at(self)]

    return Own()


@eager
def test_what_a_scheduler_is_given_is_not_stored(backend, tmp_path):
    def make(job, optimizer):
        args = argparse.Namespace(hf_token=f"s3cret-{job}", note=f"s3cret-{job}", job=job)
        held = {"args": args, "options": {**vars(args), "steps": 0}, "login": f"s3cret-{job}"}

        def rate_at(scheduler):
            scheduler.options["steps"] += 1
            assert scheduler.args.note == scheduler.options["note"] == f"s3cret-{job}"
            return 1 / scheduler.options["steps"]

        return own_scheduler(backend, optimizer, rate_at, **held)

    found = [
        it
        for job, n in enumerate((2, 4, 4))
        for it in rates(backend, tmp_path, partial(make, job), n)
    ]
    assert found == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])
    assert [name for name, it in contents_of(tmp_path).items() if b"s3cret" in it] == []


def test_what_a_torch_optimizer_is_given_is_not_stored(tmp_path):
    import torch

    class Reporting(torch.optim.SGD):
        def __init__(self, parameters, args):
            super().__init__([{"params": parameters, "api_key": args.api_key}], 0.1)
            self.args = args

    for limit in (1, 2):
        kit, args = load_kit("torch"), argparse.Namespace(api_key=f"s3cret-{limit}", x="s3cret")
        optimizer = Reporting((model := kit.dot([0.0])).parameters(), args)
        kit.trainer(model, optimizer, mean_output, work_dir=tmp_path).fit(ones(1), max_epochs=limit)
        assert optimizer.param_groups[0]["api_key"] == optimizer.args.api_key == f"s3cret-{limit}"
    assert [name for name, it in contents_of(tmp_path).items() if b"s3cret" in it] == []


@eager
@pytest.mark.parametrize("place", ["attribute", "closure"])
def test_an_iterator_in_a_scheduler_resumes_and_rolls_back(backend, place, tmp_path):
    def make(optimizer):
        cycle = (it for it in itertools.cycle([0.05, 0.04, 0.03, 0.02, 0.01]))
        if place == "attribute":
            return own_scheduler(backend, optimizer, lambda it: next(it.cycle), cycle=cycle)
        take = lambda: next(cycle)  # noqa: E731
        return own_scheduler(backend, optimizer, lambda it: it.take(), take=take)

    once = iter([True])
    back = at_step(5, lambda it: next(once, False) and it.request_rollback(4))
    found = rates(backend, tmp_path, make, 3)
    found += rates(backend, tmp_path, make, 6, back, CheckpointHook(None))
    assert found == [0.05, 0.04, 0.03, 0.02, 0.01, 0.02, 0.01, 0.05]


def test_a_new_trainer_takes_a_used_optimizer_for_no_edit(tmp_path):
    kit = load_kit("torch")
    optimizer = kit.optimizer(model := kit.dot([0.0]), "sgd", 0.8)
    scheduler, seen = kit.halving_scheduler(optimizer, 0.8), On(after_train_iter=lambda it: it.lr)
    for limit in (2, 4):
        hooks = [LrHook(scheduler=scheduler), seen]
        kit.trainer(model, optimizer, mean_output, hooks=hooks, work_dir=tmp_path).fit(
            ones(9), max_iters=limit
        )
    optimizer = kit.optimizer(model, "sgd", 0.8)
    hooks = [LrHook(scheduler=kit.halving_scheduler(optimizer, 0.8)), seen]
    for limit in (4, 6):
        kit.trainer(model, optimizer, mean_output, hooks=hooks, work_dir=tmp_path).fit(
            ones(9), max_iters=limit
        )
    assert seen.seen == pytest.approx([0.8 / 2**t for t in range(6)])


def activated(backend, name):
    if backend == "jax":
        import jax
        from flax import nnx

        return nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), getattr(jax.nn, name.lower()))
    nn = pytest.importorskip(backend).nn
    return nn.Sequential(nn.Linear(1, 1), getattr(nn, name)())


def test_another_activation_is_named(kit, tmp_path):
    def fit(name):
        model = activated(kit.name, name)
        optimizer = kit.optimizer(model, "sgd", 0.1)
        kit.trainer(model, optimizer, mean_output, work_dir=tmp_path).fit(ones(1), max_epochs=1)

    fit("Tanh"), fit("Tanh")
    with pytest.raises(CheckpointError, match=r"(?i)layer \S*1 was tanh and is relu"):
        fit("ReLU")


Mode = enum.Enum("Mode", "mean sum")


def configured(config):
    import torch

    class Configured(torch.nn.Linear):
        def __init__(self, config, option=None):
            super().__init__(1, 1)
            self.config, self.option = config, option

        def forward(self, x):
            return self.scaled(super().forward(x))

        def scaled(self, x):
            options = self.config if isinstance(self.config, dict) else vars(self.config)
            return x * options["scale"] * (1 if options["distributed"] else 1.0)

    return partial(Configured, config)


def with_options(kind, scale=1.0, **others):
    return configured(kind(**{"scale": scale, "distributed": False} | others))


def with_lora(alpha):
    import peft
    import torch

    config = peft.LoraConfig(r=1, lora_alpha=alpha, target_modules=["0"])
    return peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(1, 1)), config)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda k: with_options(dict, 1.0 + k)(), "config.scale=1.0 and has config.scale=2.0"),
        (lambda k: with_options(argparse.Namespace, 1.0 + k)(), "config.scale=1.0"),
        (lambda k: with_options(dict)(Mode(k + 1)), "option=mean and has option=sum"),
        (lambda k: with_options(dict)([None, 0.5][k]), "option=None and has option=0.5"),
        (lambda k: with_options(dict)(["pre-norm", "SiLU"][k]), "option=pre-norm"),
        (lambda k: with_options(dict)(partial(round, ndigits=k)), "round ndigits=0"),
        (lambda k: with_lora(1 + k), "scaling.default=1.0 and has scaling.default=2.0"),
        (lambda k: with_options(dict, lr=k, job=k, distributed=bool(k))(), None),
    ],
)
def test_a_setting_counts_wherever_the_forward_pass_reads_it(build, cause, tmp_path):
    kit = load_kit("torch")

    def fit(k, limit):
        model = build(k)
        trainer = kit.trainer(model, decaying(kit, model, 0), mean_output, work_dir=tmp_path)
        trainer.fit(ones(1), max_epochs=limit)
        return trainer.resume_step

    assert [fit(0, 1), fit(0, 2)] == [None, 1]
    if cause is None:
        assert fit(1, 3) == 2
    else:
        with pytest.raises(CheckpointError, match=cause):
            fit(1, 3)


def test_torchs_wrappers_are_no_other_layers(tmp_path):
    import torch
    from torch import nn
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrappers = [
        lambda it: it,
        lambda it: nn.Sequential(checkpoint_wrapper(it[0]), it[1]),
        lambda it: torch.compile(it, backend="eager"),
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ]
    kit = load_kit("torch")
    for limit, wrap in enumerate(wrappers, 1):
        model = wrap(nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.Tanh()), nn.BatchNorm1d(1)))
        trainer = kit.trainer(
            model, kit.optimizer(model, "sgd", 0.1), mean_output, work_dir=tmp_path
        )
        trainer.fit([np.arange(2, dtype="f4")[:, None]], max_epochs=limit)
        assert (trainer.resume_step or 0) == limit - 1


def test_an_unseeded_split_is_refused(tmp_path):
    import torch
    from torch.utils.data import DataLoader, random_split

    def fit(seed, limit):
        torch.manual_seed(seed)
        parts = random_split(torch.ones(64, 1).unbind(), [48, 16])
        kit, model = load_kit("torch"), load_kit("torch").dot([0.0])
        trainer = kit.trainer(
            model, kit.optimizer(model, "sgd", 0.1), mean_output, work_dir=tmp_path
        )
        trainer.fit(*(DataLoader(it, 16) for it in parts), max_epochs=limit)

    fit(0, 1), fit(0, 2)
    with pytest.raises(CheckpointError, match=r"training data.*Subset.indices.*validation data"):
        fit(1, 3)


@pytest.mark.parametrize("change", ["seed", "shuffle"])
def test_a_torch_epoch_ends_in_the_order_in_which_it_began(change, tmp_path, recwarn):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    def seen(is_edited, limit):
        x, kit = torch.arange(16.0)[:, None], load_kit("torch")
        sampler = DistributedSampler(x, 1, 0, seed=is_edited)
        data = (
            DataLoader(x, 2, sampler=sampler)
            if change == "seed"
            else DataLoader(x, 2, not is_edited)
        )
        model, hook = kit.dot([0.0]), On(after_train_iter=lambda it: it.batch[:, 0].tolist())
        trainer = kit.trainer(
            model, kit.optimizer(model, "sgd", 0.1), mean_output, hooks=[hook], work_dir=tmp_path
        )
        trainer.fit(data, max_iters=limit)
        return [it for batch in hook.seen for it in batch]

    assert sorted(seen(0, 3) + seen(1, 5) + seen(1, 8)) == list(range(16))
