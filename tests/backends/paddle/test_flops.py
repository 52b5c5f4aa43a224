"""`ThroughputHook` on Paddle, against arithmetic. This pins the private API that counting uses."""

import sys
import threading
import types

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.linalg import matmul as imported_matmul
from paddle.nn import functional

from hookcore import UnsupportedError
from hookcore.backends.paddle import PaddleEngine, Trainer
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import mlp_trainer, samples
from hookcore.conformance._ranks import on_ranks
from hookcore.engine import EngineOptions
from hookcore.hooks import BackwardHook, ThroughputHook

BATCH, LENGTH, WIDTH, HEADS, HIDDEN, WORDS, LAYERS = 2, 6, 8, 2, 16, 11, 3
TOKENS = np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH) % WORDS
FOR_A_TOKEN = 4 * WIDTH**2 + 2 * WIDTH * HIDDEN + 2 * LENGTH * WIDTH  # projections, MLP, attention


def counted(model, loss_fn, batch, *hooks, **options):
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    trainer = Trainer(model, optimizer, loss_fn, hooks=[ThroughputHook(every=1), *hooks], **options)
    trainer.fit([batch], max_epochs=1)
    return trainer.metrics.latest("throughput/flops_per_step")


def of(product, weight, batch):
    """The FLOPs of `product(batch, weight)`, in which only the weight learns."""
    model = nn.ParameterList([paddle.create_parameter(weight, "float32")])
    return counted(model, lambda it, x: product(x, it[0]).mean(), np.ones(batch, "f4"))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_transformer(reentrant):
    def loss_fn(model, tokens):
        x = model[0](tokens)
        for layer in list(model)[1:]:
            x = layer(x) if reentrant is None else recompute(layer, x, use_reentrant=reentrant)
        return x.mean()

    layers = [nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers)
    assert counted(model, loss_fn, TOKENS) == 3 * 2 * TOKENS.size * LAYERS * FOR_A_TOKEN


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w,
        lambda x, w: w.__rmatmul__(x),
        lambda x, w: x.matmul(w),
        lambda x, w: paddle.mm(x, w),
        lambda x, w: imported_matmul(x, w),
        lambda x, w: paddle.matmul(other=w, input=x),
        lambda x, w: paddle.matmul(x.T, w, transpose_x=True),
        lambda x, w: paddle.matmul(x.T, w.T, True, True),
        lambda x, w: paddle.bmm(x[None], mat2=w[None]),
        lambda x, w: paddle.addmm(paddle.ones([2, 5]), x, w),
        lambda x, w: paddle.baddbmm(paddle.ones([1, 2, 5]), x[None], w[None]),
        lambda x, w: paddle.tensordot(x, w, 1),
        lambda x, w: paddle.einsum("ij,jk->ik", x, w),
        lambda x, w: paddle.einsum("...j,jk", x[None], w) + paddle.einsum("ij,ij->ij", w, w).sum(),
        lambda x, w: functional.linear(x, w),
        lambda x, w: functional.linear(x, w, w[0]),
        lambda x, w: sum(paddle.mv(x, it) for it in w.T),
        lambda x, w: sum(paddle.dot(a, b) for a in x for b in w.T),
    ],
)
def test_each_way_to_write_a_product(product):
    assert of(product, [3, 5], (2, 3)) == 2 * 2 * (2 * 3 * 5)


@pytest.mark.parametrize(
    ("product", "kernel", "image", "multiplications"),
    [
        (functional.conv1d, [4, 2, 3], (1, 2, 7), 4 * 5 * 2 * 3),
        (functional.conv2d, [4, 2, 3, 3], (1, 2, 7, 7), 4 * 25 * 2 * 9),
        (functional.conv3d, [4, 2, 1, 1, 3], (1, 2, 1, 1, 7), 4 * 5 * 2 * 3),
        (lambda x, w: functional.conv2d(x, w, groups=2), [2, 1, 3, 3], (1, 2, 7, 7), 2 * 25 * 9),
        (functional.conv2d_transpose, [2, 4, 3, 3], (1, 2, 7, 7), 2 * 49 * 4 * 9),
    ],
)
def test_convolutions(product, kernel, image, multiplications):
    assert of(product, kernel, image) == 2 * 2 * multiplications


@pytest.mark.parametrize("is_fused", [False, True])
def test_attention(monkeypatch, is_fused):
    def attend(x, values):
        if is_fused:
            return paddle._C_ops.flash_attn(x, x, values)[0]
        return functional.scaled_dot_product_attention(x, x, values)

    monkeypatch.setattr(paddle._C_ops, "flash_attn", lambda q, k, v: (v * 1, None))  # a GPU's
    shape = BATCH, LENGTH, HEADS, 4
    assert of(attend, shape, shape) == 2 * BATCH * HEADS * LENGTH**2 * 4 * (1 + 2)


def test_a_frozen_convolution_and_an_lstm():
    model = nn.Sequential(nn.Conv1D(2, 4, 3), nn.LSTM(5, 3))
    for it in model[0].parameters():
        it.stop_gradient = True
    found = counted(model, lambda model, x: model(x)[0].mean(), np.ones((1, 2, 7), "f4"))
    convolution, inputs, states = 4 * 5 * 2 * 3, 4 * 5 * 12, 3 * 12
    assert found == 2 * (convolution + 2 * inputs + (2 + 3 * 3) * states)


def test_a_detached_branch_and_a_teacher_have_no_backward_pass():
    def loss_fn(model, x):
        with paddle.no_grad():
            model[0](x)
        return model[1](model[0](x).detach()).sum()

    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5))
    assert counted(model, loss_fn, np.ones((1, 2), "f4")) == 2 * (2 * 2 * 3 + 2 * 3 * 5)


@pytest.mark.parametrize("way", ["compile", "to_static", "micro_batch"])
def test_an_mlp_however_it_runs(way):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    model = paddle.jit.to_static(model) if way == "to_static" else model
    hooks = [BackwardHook(micro_batch=3)] * (way == "micro_batch")
    batch = np.ones((10, 4), "f4")
    found = counted(model, lambda it, x: it(x).mean(), batch, *hooks, compile=way == "compile")
    assert found == 2 * 10 * (2 * 4 * 8 + 3 * 8 * 2)


def test_another_threads_products_do_not_count():
    def product(x, w):
        (thread := threading.Thread(target=lambda: x @ x.T)).start()
        thread.join()
        return x @ w

    assert of(product, [3, 5], (2, 3)) == 2 * 2 * (2 * 3 * 5)


def _on_a_rank(kit, rank):
    plain, counting = mlp_trainer(kit), mlp_trainer(kit, ThroughputHook(every=1))
    for trainer in (plain, counting):
        trainer.fit([samples(3)] * 4, max_epochs=1)
    np.testing.assert_equal(counting.get_weights(), plain.get_weights())
    return counting.metrics.latest("throughput/flops_per_step")


def test_two_ranks_count_together():
    assert on_ranks(load_kit("paddle"), _on_a_rank) == [2 * 2 * 3 * (2 * 4 * 8 + 3 * 8 * 2)] * 2


class Doubled(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, is_product):
        return x @ paddle.eye(5) * 2 if is_product else x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


def test_a_py_layer_without_products_costs_nothing():
    assert of(lambda x, w: Doubled.apply(x @ w, False), [3, 5], (2, 3)) == 2 * 2 * (2 * 3 * 5)


@pytest.mark.parametrize(
    ("product", "name"),
    [
        (lambda x, w: Doubled.apply(x @ w, True), "Doubled"),
        (lambda x, w: functional.bilinear(x, x @ w, w[None]), "bilinear"),
        (lambda x, w: paddle.linalg.multi_dot([w, w.T, w]), "multi_dot"),
        (lambda x, w: w * paddle.grad((x @ w).sum(), w)[0], "paddle.grad"),
        (lambda x, w, kept=imported_matmul: kept(x, w), "matmul"),
    ],
)
def test_what_cannot_be_counted_is_refused(product, name):
    before = paddle._C_ops.matmul, paddle.Tensor.__matmul__
    with pytest.raises(UnsupportedError, match=f"{name} .*flops="):
        of(product, [3, 5], (2, 3))
    assert (paddle._C_ops.matmul, paddle.Tensor.__matmul__) == before


def test_layers_that_change_their_own_parameters_train_as_without_the_count():
    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.lstm = (
                nn.Embedding(WORDS, 2, max_norm=0.5),
                nn.LSTM(2, 2, 2, dropout=0.5),
            )
            self.head = nn.utils.spectral_norm(nn.Linear(2, 3))
            self.quantizer = nn.quant.quant_layers.FakeQuantMovingAverageAbsMax()

        def forward(self, x):
            return self.quantizer(self.head(self.lstm(self.words(x))[0]))

    def trained(*hooks):
        paddle.seed(0)
        model = Model()
        optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
        Trainer(model, optimizer, lambda it, x: it(x).sum(), hooks=hooks, seed=0).fit(
            [TOKENS, TOKENS[:1]], max_epochs=2
        )
        return {name: it.tolist() for name, it in model.state_dict().items()}

    assert trained(ThroughputHook(every=1)) == trained()


def test_a_gpu_is_named_as_its_maker_does_so_that_its_peak_is_known(monkeypatch):
    engine = PaddleEngine(nn.Linear(1, 1), EngineOptions())
    monkeypatch.setattr(engine.tensors, "device", "gpu:1")
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", {"gpu:1": "Tesla T4"}.get)
    assert engine.device_names() == ["Tesla T4"]


def test_a_library_that_only_claims_to_be_a_module(monkeypatch):
    class Library:
        __slots__ = ()
        __class__ = types.ModuleType

    monkeypatch.setitem(sys.modules, "a_library_of_cffi", Library())
    model = paddle.nn.Linear(3, 5, bias_attr=False)
    flops = counted(model, lambda it, x: it(x).sum(), np.ones((2, 3), "f4"))
    assert flops == 2 * (2 * 2 * 3 * 5)
