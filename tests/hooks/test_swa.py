"""`SwaHook` against `torch.optim.swa_utils`, and against arithmetic on Paddle and JAX."""

import copy
import itertools

import numpy as np
import pytest

from hookcore import ArrayLoader, ConfigError
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import (
    dot_trainer,
    mlp_trainer,
    ones,
    samples,
    squared_error,
    w_of,
)
from hookcore.hooks import BackwardHook, EarlyStopHook, ModelEmaHook, SwaHook, TimeLimitHook

X, Y = samples(22)
BATCHES = [(X[at : at + 6], Y[at : at + 6]) for at in range(0, 22, 6)]  # the last is short


@pytest.mark.parametrize("momentum", [0.1, None])
def test_it_is_averaged_model_and_update_bn(momentum):
    import torch
    from torch import nn
    from torch.optim import swa_utils

    from hookcore.backends.torch import Trainer

    torch.manual_seed(0)
    twice = nn.BatchNorm1d(8, momentum=momentum)
    parts = [nn.Linear(4, 8), twice, nn.Tanh(), nn.Linear(8, 8), twice, nn.Linear(8, 8)]
    ours = nn.Sequential(*parts, nn.BatchNorm1d(8), nn.Linear(8, 2))
    theirs, batches = copy.deepcopy(ours), [tuple(map(torch.tensor, it)) for it in BATCHES]
    optimizer, averaged = torch.optim.SGD(theirs.parameters(), 0.1), swa_utils.AveragedModel(theirs)
    for step, batch in enumerate(batches * 3, 1):
        optimizer.zero_grad()
        squared_error(theirs, batch).backward()
        optimizer.step()
        if step >= 4 and step % 2 == 0:
            averaged.update_parameters(theirs)
    swa_utils.update_bn(batches, averaged)

    hook = SwaHook(4, 2)
    trainer = Trainer(ours, torch.optim.SGD(ours.parameters(), 0.1), squared_error, hooks=[hook])
    trainer.fit(batches, batches, max_epochs=3)
    wanted = {name: it.numpy() for name, it in averaged.module.state_dict().items()}
    close(trainer.get_weights(), wanted)
    assert (hook.count, twice.momentum) == (averaged.n_averaged, momentum)


def check_hidden_statistics(weights, kernel, bias, mean, variance):
    """Of a layer behind the first linear one, so they depend on the averaged weights."""
    hidden = [x @ weights[kernel] + weights[bias] for x, _ in BATCHES]
    close(weights[mean], np.mean([it.mean(0) for it in hidden], 0), tolerance=2e-6)
    close(weights[variance], np.mean([it.var(0) for it in hidden], 0), tolerance=2e-6)


def test_paddles_statistics():
    import paddle
    from paddle import nn

    from hookcore.backends.paddle import Trainer

    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1D(8, momentum=0.7), nn.Linear(8, 2))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    trainer = Trainer(model, optimizer, squared_error, hooks=[SwaHook(2, 1)])
    trainer.fit(BATCHES, BATCHES, max_epochs=2)
    check_hidden_statistics(trainer.get_weights(), "0.weight", "0.bias", "1._mean", "1._variance")
    assert model[1]._momentum == 0.7


def test_linens_statistics_beside_state_of_another_kind():
    import jax
    import optax
    from flax import linen

    from hookcore.backends.jax import Trainer

    norm = linen.BatchNorm(use_running_average=False, momentum=0.999)
    network = linen.Sequential([linen.Dense(8), norm, linen.Dense(2)])
    variables = network.init(jax.random.key(0), X)

    def loss_fn(params, batch, state):
        given = {"params": params, "batch_stats": state["norm"]}
        output, new = network.apply(given, batch[0], mutable="batch_stats")
        state = {**state, "norm": new["batch_stats"], "calls": state["calls"] + 1}
        return {"loss": ((output - batch[1]) ** 2).mean() * state["var"], "state": state}

    state = {"norm": variables["batch_stats"], "calls": np.float32(0), "var": np.float32(2)}
    state = jax.tree.map(jax.numpy.asarray, state)
    hooks = [SwaHook(2, 1)]
    trainer = Trainer(variables["params"], optax.sgd(0.1), loss_fn, state=state, hooks=hooks)
    trainer.fit(BATCHES, max_epochs=1)
    weights = trainer.get_weights()
    statistics = "state.norm.layers_1.mean", "state.norm.layers_1.var"
    check_hidden_statistics(weights, "layers_0.kernel", "layers_0.bias", *statistics)
    assert (weights["state.calls"], weights["state.var"]) == (8, 2)


@pytest.mark.parametrize("momentum", [0.01, 0.9])
def test_statistics_that_are_corrected_by_a_count(momentum):
    """At 0.01 the correction has faded after four steps. At 0.9 it would double a plain mean."""
    import equinox as eqx
    import jax
    import optax

    from hookcore.backends.jax import Trainer

    def normalised(model, x, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    def loss_fn(model, batch, state):
        output, state = normalised(model, batch, state)
        return {"loss": (output * 0).mean(), "state": state}

    make = eqx.nn.make_with_state(eqx.nn.BatchNorm)
    model, state = make(4, "batch", momentum=momentum, mode="batch")
    trainer = Trainer(model, optax.sgd(0.1), loss_fn, state=state, hooks=[SwaHook(1, 1)])
    trainer.fit([X] * 4, max_epochs=1)
    output, _ = normalised(eqx.nn.inference_mode(trainer.model), X, trainer.state)
    close(output.mean(0), np.zeros(4), tolerance=1e-5)


def test_a_stream_without_end_gives_as_many_batches_as_were_trained(any_kit):
    class Endless:
        def __iter__(self):
            return itertools.cycle(BATCHES)

    for max_batches, count in ((None, 3), (2, 2)):
        trainer = mlp_trainer(any_kit, SwaHook(1, 1, max_batches=max_batches), batchnorm=True)
        trainer.fit(Endless(), max_iters=3)
        close(trainer.get_weights()["0.running_mean"], X[: 6 * count].mean(0))


def test_pauses_trials_and_further_calls_change_no_bit(any_kit, tmp_path):
    def build(*hooks, **options):
        return mlp_trainer(any_kit, SwaHook(2, 2), *hooks, batchnorm=True, dropout=0.2, **options)

    def loader():
        return any_kit.loader(list(zip(X, Y, strict=True)), 6, shuffle=True)

    unbroken = build()
    unbroken.fit(loader(), max_epochs=2)
    for work_dir in (None, tmp_path):
        trainer, data = build(work_dir=work_dir), loader()
        for epochs in (1, 2, 2):
            trainer.dry_run(data)
            trainer.fit(data, max_epochs=epochs)
        equal(trainer.get_weights(), unbroken.get_weights())
    paused, data = build(TimeLimitHook(1e-6)), loader()
    while paused.is_paused or not paused.step:
        paused.fit(data, max_epochs=2)
    equal(paused.get_weights(), unbroken.get_weights())


def test_afterwards_it_is_evaluated_and_not_the_moving_average(any_kit):
    trainer = dot_trainer(any_kit, SwaHook(0, 1), ModelEmaHook(0.9))
    trainer.fit(ArrayLoader(np.ones((3, 1)), 1), max_epochs=1)
    close([w_of(trainer), trainer.evaluate(ones(1))["val/loss"]], [-0.2, -0.2])


def test_only_one_hook_chooses_the_last_weights(any_kit):
    with pytest.raises(ConfigError, match="both choose the weights"):
        dot_trainer(any_kit, SwaHook(1), EarlyStopHook("val/loss", "min", restore_best=True))


@pytest.mark.parametrize("micro_batch", [3, "auto"])
def test_statistics_are_recomputed_in_micro_batches(micro_batch):
    import torch

    from hookcore.backends.torch import Trainer

    def loss_fn(model, batch):
        if len(batch[0]) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return squared_error(model, batch)

    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    hooks = [SwaHook(1), BackwardHook(micro_batch=micro_batch)]
    trainer = Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn, hooks=hooks)
    trainer.fit(BATCHES[:3], max_epochs=2)
    wanted = X[:18].reshape(6, 3, 4).var(1, ddof=1).mean(0)
    assert model[0].running_var.numpy() == pytest.approx(wanted, rel=1e-5)
