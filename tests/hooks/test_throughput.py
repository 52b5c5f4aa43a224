"""`ThroughputHook` on a transformer's block, against arithmetic."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hookcore import UnsupportedError
from hookcore.backends import jax as jax_backend
from hookcore.backends import torch as torch_backend
from hookcore.conformance._fixtures import On, dot_trainer, mlp_trainer, ones, samples
from hookcore.hooks import BackwardHook, FreezeHook, ThroughputHook

BATCH, LENGTH, WIDTH, HEADS, HIDDEN, WORDS, LAYERS = 2, 6, 8, 2, 16, 11, 3
TOKENS = np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH) % WORDS
FOR_A_TOKEN = 4 * WIDTH**2 + 2 * WIDTH * HIDDEN + 2 * LENGTH * WIDTH  # projections, MLP, attention
TRANSFORMER = 3 * 2 * TOKENS.size * LAYERS * FOR_A_TOKEN


def counted(trainer, batch=TOKENS):
    trainer.fit([batch], max_epochs=1)
    return trainer.metrics.latest("throughput/flops_per_step")


def on_torch(model, loss_fn):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return torch_backend.Trainer(model, optimizer, loss_fn, hooks=[ThroughputHook(every=1)])


def on_jax(weights, loss_fn):
    return jax_backend.Trainer(weights, optax.sgd(0.01), loss_fn, hooks=[ThroughputHook(every=1)])


@pytest.mark.parametrize("dropout", [0.0, 0.1])  # with dropout, a CPU does not fuse attention
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_transformer_on_torch(reentrant, dropout):
    def loss_fn(model, tokens):
        x = model[0](tokens)
        for layer in model[1:]:
            x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
        return x.mean()

    layers = [
        nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, dropout, batch_first=True)
        for _ in range(LAYERS)
    ]
    assert (
        counted(on_torch(nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers), loss_fn))
        == TRANSFORMER
    )


@pytest.mark.parametrize("remat", [lambda it: it, jax.checkpoint])
def test_a_scanned_transformer_on_jax(remat):
    def block(x, own):
        q, k, v = ((x @ own[it]).reshape(BATCH, LENGTH, HEADS, -1) for it in "qkv")
        x = x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ own["o"]
        return x + jax.nn.relu(x @ own["up"]) @ own["down"], None

    shapes = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {
        "up": (WIDTH, HIDDEN),
        "down": (HIDDEN, WIDTH),
    }
    layers = {name: jnp.full((LAYERS, *it), 0.01) for name, it in shapes.items()}

    def loss_fn(weights, tokens):
        return jax.lax.scan(remat(block), weights["words"][tokens], weights["layers"])[0].mean()

    assert (
        counted(on_jax({"words": jnp.ones((WORDS, WIDTH)), "layers": layers}, loss_fn))
        == TRANSFORMER
    )


def test_a_frozen_convolution_and_an_lstm_on_torch():
    model = nn.Sequential(nn.Conv1d(2, 4, 3).requires_grad_(False), nn.LSTM(5, 3, batch_first=True))
    found = counted(on_torch(model, lambda model, x: model(x)[0].mean()), np.ones((1, 2, 7), "f4"))
    convolution, inputs, states = 4 * 5 * 2 * 3, 4 * 5 * 12, 3 * 12
    assert found == 2 * (convolution + 2 * inputs + (2 + 3 * 3) * states)


def test_a_convolution_behind_a_stopped_gradient_on_jax():
    def loss_fn(weights, x):
        features = jax.lax.stop_gradient(jax.lax.conv(x, weights["kernel"], (1,), "VALID"))
        return (features @ weights["head"]).mean()

    weights = {"kernel": jnp.ones((4, 2, 3)), "head": jnp.ones((5, 3))}
    found = counted(on_jax(weights, loss_fn), np.ones((1, 2, 7), "f4"))
    assert found == 2 * (4 * 5 * 2 * 3 + 2 * 4 * 5 * 3)


def test_a_detached_branch_has_no_backward_pass_on_torch():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5))
    trainer = on_torch(model, lambda model, x: model[1](model[0](x).detach()).sum())
    assert counted(trainer, np.ones((1, 2), "f4")) == 2 * (2 * 3 + 2 * 3 * 5)


def test_an_embedding_that_clips_its_rows_trains_as_without_the_count():
    def trained(*hooks):
        torch.manual_seed(0)
        model = nn.Embedding(WORDS, 2, max_norm=0.5)
        optimizer = torch.optim.SGD(model.parameters(), 9.0)
        trainer = torch_backend.Trainer(model, optimizer, lambda it, x: it(x).sum(), hooks=hooks)
        trainer.fit([TOKENS], max_epochs=1)
        return model.weight.tolist()

    assert trained(ThroughputHook(every=1)) == trained()


def beside_a_teacher(x, w):
    with torch.inference_mode():
        nn.functional.linear(x, w.T)
    return x @ w


def gradient_penalty(x, w):
    x = x.clone().requires_grad_()
    return torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)[0].square()


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda x, w: torch.zeros(2, 5).addmm_(x, w), 2),
        (beside_a_teacher, 1 + 2),
        (gradient_penalty, 3 + 3),
        (lambda x, w: torch.func.grad(lambda it: (it @ w).tanh().sum())(x).square(), 2 + 3),
    ],
)
def test_products_in_place_in_inference_mode_and_in_a_gradient(function, products):
    trainer = on_torch(nn.ParameterList([torch.ones(3, 5)]), lambda it, x: function(x, it[0]).sum())
    assert counted(trainer, np.ones((2, 3), "f4")) == products * 2 * (2 * 3 * 5)


def test_thawed_layers_are_counted_anew(any_kit):
    seen = On(after_train_epoch=lambda it: it.metrics.latest("throughput/flops_per_step"))
    first = sorted(mlp_trainer(any_kit).parameters())[:2]
    trainer = mlp_trainer(any_kit, ThroughputHook(every=2), FreezeHook(first, until=3), seen)
    trainer.fit([samples(1)] * 2, max_epochs=2)
    assert seen.seen == [2 * (4 * 8 + 2 * 8 * 2), 2 * (2 * 4 * 8 + 3 * 8 * 2)]


def test_a_buffer_that_grows_gets_no_row_from_the_count():
    def loss_fn(model, x):
        model.bank = torch.cat([model.bank, x])
        return model(x).sum()

    (model := nn.Linear(2, 1)).register_buffer("bank", torch.zeros(0, 2))
    counted(on_torch(model, loss_fn), np.ones((3, 2), "f4"))
    assert model.bank.shape == (3, 2)


def test_what_cannot_be_counted_is_refused_at_the_first_step():
    def loss_fn(weights, x):
        turned = jax.lax.while_loop(lambda it: it.sum() < 9, lambda it: it @ it + 1, x)
        return (turned * weights["w"]).sum()

    with pytest.raises(UnsupportedError, match=r"while .*flops="):
        counted(on_jax({"w": jnp.ones(())}, loss_fn), np.ones((2, 2), "f4"))
    with pytest.raises(UnsupportedError, match=r"_trilinear .*flops="):
        counted(on_torch(nn.Bilinear(2, 2, 1), lambda it, x: it(x, x).sum()), np.ones((2, 2), "f4"))


@pytest.mark.parametrize(
    ("name", "has_mfu"), [("NVIDIA H100 80GB HBM3", True), ("NVIDIA H100 MIG 1g", False)]
)
def test_the_peak_goes_by_the_devices_whole_name(any_kit, monkeypatch, caplog, name, has_mfu):
    trainer = dot_trainer(any_kit, ThroughputHook(1e9, every=2))
    monkeypatch.setattr(type(trainer), "device_names", lambda _: [name])
    with caplog.at_level(logging.WARNING):
        trainer.fit(ones(2), max_epochs=1)
    assert ("throughput/mfu" in trainer.metrics) == has_mfu != ("peak_flops=" in caplog.text)


@pytest.mark.parametrize("micro_batch", [3, "auto"])
def test_micro_batches_are_counted_in_parts_that_fit(micro_batch):
    def loss_fn(model, x):
        if len(x) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(x).mean()

    model = nn.Linear(4, 5)
    hooks = [ThroughputHook(every=1), BackwardHook(micro_batch=micro_batch)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trainer = torch_backend.Trainer(model, optimizer, loss_fn, hooks=hooks)
    assert counted(trainer, np.ones((10, 4), "f4")) == 2 * 2 * 10 * 4 * 5


def test_micro_batches_are_counted_on_jax():
    hooks = [ThroughputHook(every=1), BackwardHook(micro_batch=3)]
    trainer = jax_backend.Trainer(
        {"w": jnp.ones((4, 5))}, optax.sgd(0.01), lambda it, x: (x @ it["w"]).mean(), hooks=hooks
    )
    assert counted(trainer, np.ones((10, 4), "f4")) == 2 * 2 * 10 * 4 * 5
