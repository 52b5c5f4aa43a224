"""Every kind of layer and tensor that Paddle ships, against a plain loop."""

import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from hookcore.backends.paddle import Trainer, _private
from hookcore.conformance import load_kit
from hookcore.hooks import BackwardHook, FingerprintHook, ModelEmaHook

Sweep = runpy.run_path(str(Path(__file__).parents[1] / "layer_sweep.py"))["Sweep"]


class Around(nn.Layer):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.first, self.layer, self.call = nn.Linear(4, 4), layer, call

    def forward(self, x):
        result = self.call(self.layer, self.first(x))
        return result[0] if isinstance(result, tuple) else result


def cell(layer, x):
    return layer(x[:, 0])


def looked_up(layer, x):
    return layer((x[..., :2] > 0).astype("int64").sum(-1)) * x.mean()


def with_axes(count):
    return lambda layer, x: layer(x.reshape([4, 3, 2, 2, *[1] * (count - 2)]))


class Masked(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", paddle.triu(paddle.full([3, 3], -np.inf), 1))
        self.attention = nn.MultiHeadAttention(4, 2)

    def forward(self, x):
        return self.attention(x, attn_mask=self.mask)


LAYERS = {
    "SimpleRNN": lambda: Around(nn.SimpleRNN(4, 2)),
    "LSTM": lambda: Around(nn.LSTM(4, 2)),
    "deep LSTM": lambda: Around(nn.LSTM(4, 3, 2, "bidirect", dropout=0.3)),
    "projected LSTM": lambda: Around(nn.LSTM(4, 3, proj_size=2)),
    "GRU": lambda: Around(nn.GRU(4, 2, 2, time_major=True, dropout=0.3)),
    "RNN": lambda: Around(nn.RNN(nn.SimpleRNNCell(4, 2))),
    "BiRNN": lambda: Around(nn.BiRNN(nn.GRUCell(4, 2), nn.GRUCell(4, 2))),
    "LSTMCell": lambda: Around(nn.LSTMCell(4, 2), cell),
    "BatchNorm": lambda: Around(nn.BatchNorm(3), with_axes(2)),
    "BatchNorm1D": lambda: Around(nn.BatchNorm1D(3)),
    "BatchNorm2D": lambda: Around(nn.BatchNorm2D(3, weight_attr=False), with_axes(2)),
    "BatchNorm3D": lambda: Around(nn.BatchNorm3D(3, use_global_stats=True), with_axes(3)),
    "other norms": lambda: Around(
        nn.Sequential(
            nn.LayerNorm(4),
            nn.GroupNorm(1, 3),
            nn.InstanceNorm1D(3),
            nn.LocalResponseNorm(2, data_format="NCL"),
        )
    ),
    "SpectralNorm": lambda: Around(nn.SpectralNorm([4, 3, 4], power_iters=2)),
    "attention": lambda: Around(nn.MultiHeadAttention(4, 2, 0.3)),
    "masked attention": lambda: Around(Masked()),
    "Transformer": lambda: Around(nn.Transformer(4, 2, 1, 1, 8), lambda it, x: it(x, x)),
    "Embedding": lambda: Around(nn.Embedding(3, 2, padding_idx=0), looked_up),
    "sparse Embedding": lambda: Around(nn.Embedding(3, 2, sparse=True), looked_up),
    "Embedding with max_norm": lambda: Around(nn.Embedding(3, 2, max_norm=0.5), looked_up),
    "convolutions": lambda: Around(
        nn.Sequential(nn.Conv1D(3, 2, 2), nn.PReLU(2), nn.Conv1DTranspose(2, 1, 2))
    ),
    "random": lambda: Around(nn.Sequential(nn.Dropout(), nn.AlphaDropout())),
    "Bilinear": lambda: Around(nn.Bilinear(4, 4, 2), lambda it, x: it(x[:, 0], x[:, 1])),
    "HSigmoidLoss": lambda: Around(
        nn.HSigmoidLoss(4, 4), lambda it, x: it(x[:, 0], paddle.arange(4))
    ),
    "spectral_norm": lambda: Around(nn.utils.spectral_norm(nn.Linear(4, 3))),
    "weight_norm": lambda: Around(nn.utils.weight_norm(nn.Linear(4, 3))),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_does_as_in_a_plain_loop(layer, tmp_path):
    def optimizer(model):
        return paddle.optimizer.Momentum(0.2, 0.5, model.parameters())

    sweep = Sweep(paddle, load_kit("paddle"), LAYERS[layer], optimizer, ("_u", "_v", "mask"))
    sweep.check(tmp_path)


def test_a_recurrent_layer_skips_an_update_that_is_not_finite():
    model = nn.LSTM(1, 2)
    assert [_private.has_memory(it) for it in (*model.buffers(), paddle.ones(1))] == [False, True]
    before, x = model.bias_ih_l0.numpy(), np.ones((2, 3, 1), "f4")
    model(paddle.to_tensor(x))[0].mean().backward()
    wanted = before - model.bias_ih_l0.grad.numpy()
    trainer = Trainer(
        model,
        paddle.optimizer.SGD(1.0, model.parameters()),
        lambda it, x: it(x)[0].mean(),
        hooks=[BackwardHook(skip_nonfinite=True)],
    )
    trainer.fit([x * np.nan, x], max_epochs=1)
    assert model.bias_ih_l0.numpy() == pytest.approx(wanted)


TYPES = ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float64", "complex64", "bool"]


@pytest.mark.parametrize("shape", [[], [2, 3]])
@pytest.mark.parametrize("dtype", [*TYPES, "int8", "uint8", "int16"])
def test_a_buffer_of_any_type_is_saved(dtype, shape, tmp_path):
    def trainer_of(value, **options):
        model = nn.Linear(1, 1)
        model.register_buffer("held", paddle.full(shape, value, "float32").astype(dtype))
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
        return Trainer(model, optimizer, lambda it, x: it(x).mean(), **options)

    data = [np.ones((1, 1), "f4")]
    wanted = np.full(shape, True if dtype == "bool" else 3).tolist()
    for value, steps in ((3, 1), (0, 2)):
        hooks = [ModelEmaHook(0.5, buffers="average"), FingerprintHook()]
        trainer = trainer_of(value, hooks=hooks, work_dir=tmp_path / "run")
        trainer.fit(data, data, max_iters=steps)
        assert trainer.get_weights()["held"].tolist() == wanted
    trainer.save_weights(tmp_path / "file")
    paddle.save(trainer.model.state_dict(), str(tmp_path / "native.pdparams"))
    for path in ("file", "run", "native.pdparams"):
        (twin := trainer_of(0)).load_weights(tmp_path / path)
        assert twin.get_weights()["held"].tolist() == wanted, path
