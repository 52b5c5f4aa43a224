"""Every kind of layer that PyTorch ships, against a plain loop."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, parametrize, prune

from hookcore import CheckpointError
from hookcore.backends.torch import Trainer
from hookcore.conformance import load_kit
from hookcore.conformance._expect import equal
from hookcore.hooks import ModelEmaHook

Sweep = runpy.run_path(str(Path(__file__).parents[1] / "layer_sweep.py"))["Sweep"]
X = torch.randn(4, 3, 4, generator=torch.Generator().manual_seed(0))


class Around(nn.Module):
    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.first, self.layer, self.call = nn.Linear(4, 4), layer, call

    def forward(self, x):
        result = self.call(self.layer, self.first(x))
        return result[0] if isinstance(result, tuple) else result


def cell(layer, x):
    return layer(x[:, 0])


def looked_up(layer, x):
    return layer((x[..., 0] > 0).long() + (x[..., 1] > 0)) * x.mean()


def with_axes(count):
    return lambda layer, x: layer(x.reshape(4, 3, 2, 2, *[1] * (count - 2)))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(3))
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, attn_mask=self.mask)


def after_a_call(model):
    model(X)
    return model


def quantization_aware():
    model = nn.Sequential(nn.Linear(4, 4))
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return quantization.prepare_qat(model)


LAYERS = {
    "RNN": lambda: Around(nn.RNN(4, 2, 2, dropout=0.3)),
    "LSTM": lambda: Around(nn.LSTM(4, 3, 2, dropout=0.3, bidirectional=True, proj_size=2)),
    "GRU": lambda: Around(nn.GRU(4, 2, batch_first=True)),
    "RNNCell": lambda: Around(nn.RNNCell(4, 2), cell),
    "LSTMCell": lambda: Around(nn.LSTMCell(4, 2), cell),
    "GRUCell": lambda: Around(nn.GRUCell(4, 2), cell),
    "BatchNorm1d": lambda: Around(nn.BatchNorm1d(3, momentum=None)),
    "BatchNorm2d": lambda: Around(nn.BatchNorm2d(3, affine=False), with_axes(2)),
    "BatchNorm3d": lambda: Around(nn.BatchNorm3d(3, track_running_stats=False), with_axes(3)),
    "SyncBatchNorm": lambda: Around(nn.SyncBatchNorm(3)),
    "lazy": lambda: after_a_call(Around(nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()))),
    "InstanceNorm": lambda: Around(nn.InstanceNorm1d(3, affine=True, track_running_stats=True)),
    "other norms": lambda: Around(
        nn.Sequential(nn.LayerNorm(4), nn.GroupNorm(1, 3), nn.RMSNorm(4), nn.LocalResponseNorm(2))
    ),
    "attention": lambda: Around(
        nn.MultiheadAttention(4, 2, 0.3, add_bias_kv=True), lambda it, x: it(x, x, x)
    ),
    "masked attention": lambda: Around(Masked()),
    "Transformer": lambda: Around(
        nn.Transformer(4, 2, 1, 1, 8, batch_first=True), lambda it, x: it(x, x)
    ),
    "Embedding": lambda: Around(nn.Embedding(3, 2, padding_idx=0), looked_up),
    "sparse Embedding": lambda: Around(nn.Embedding(3, 2, sparse=True), looked_up),
    "Embedding with max_norm": lambda: Around(nn.Embedding(3, 2, max_norm=0.5), looked_up),
    "EmbeddingBag": lambda: Around(nn.EmbeddingBag(3, 2), looked_up),
    "convolutions": lambda: Around(
        nn.Sequential(nn.Conv1d(3, 2, 2), nn.PReLU(2), nn.ConvTranspose1d(2, 1, 2))
    ),
    "random": lambda: Around(nn.Sequential(nn.RReLU(), nn.Dropout1d(), nn.AlphaDropout())),
    "Bilinear": lambda: Around(nn.Bilinear(4, 4, 2), lambda it, x: it(x, x)),
    "adaptive softmax": lambda: Around(
        nn.AdaptiveLogSoftmaxWithLoss(4, 4, [2], 2), lambda it, x: it(x[:, 0], torch.arange(4))
    ),
    "spectral_norm": lambda: Around(parametrizations.spectral_norm(nn.Linear(4, 3))),
    "weight_norm": lambda: Around(parametrizations.weight_norm(nn.Linear(4, 3))),
    "orthogonal": lambda: Around(parametrizations.orthogonal(nn.Linear(4, 3))),
    "parametrized": lambda: Around(
        parametrize.register_parametrization(nn.GRU(4, 2), "weight_hh_l0", nn.Tanh())
    ),
    "spectral_norm as a hook": lambda: Around(nn.utils.spectral_norm(nn.Linear(4, 3))),
    "weight_norm as a hook": lambda: Around(nn.utils.weight_norm(nn.Linear(4, 3))),
    "pruned": lambda: Around(prune.random_unstructured(nn.Linear(4, 3), "weight", 0.5)),
}
COPIED = ("_u", "_v", "mask", "base")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_does_as_in_a_plain_loop(layer, tmp_path):
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.2, momentum=0.5)

    Sweep(torch, load_kit("torch"), LAYERS[layer], optimizer, COPIED).check(tmp_path)


def test_the_average_of_a_spectrally_normalised_layer_has_the_norm_one():
    torch.manual_seed(0)
    layer = parametrizations.spectral_norm(nn.Linear(3, 4))
    model = nn.Sequential(layer, nn.BatchNorm1d(4), nn.Linear(4, 1))
    trainer = Trainer(
        model,
        torch.optim.Adam(model.parameters(), 0.05),
        lambda it, x: ((it(x) - x[:, :1]) ** 2).mean(),
        hooks=[ModelEmaHook(0.95, buffers="average")],
    )
    trainer.fit(list(torch.randn(30, 8, 3)), max_epochs=1)
    [norm] = trainer.predict([X], lambda it, _: torch.linalg.matrix_norm(it[0].weight, 2))
    assert 1 <= norm < 1.15


def dynamic(layer, call=lambda layer, x: layer(x), config=quantization.default_dynamic_qconfig):
    return quantization.quantize_dynamic(Around(layer, call), {"layer": config})


def static():
    layers = quantization.QuantStub(), nn.Conv1d(3, 2, 1), nn.Linear(4, 2)
    model = nn.Sequential(*layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    return Around(quantization.convert(after_a_call(quantization.prepare(model.eval()))))


def four_bits():
    table = nn.EmbeddingBag(3, 4, mode="sum")
    table.qconfig = quantization.float_qparams_weight_only_qconfig_4bit
    layer = torch.ao.nn.quantized.EmbeddingBag.from_float(table)
    return Around(layer, lambda it, x: it(torch.arange(3), torch.tensor([0, 1])) * x.mean())


QUANTIZED = {
    "int8": lambda: dynamic(nn.Linear(4, 2, bias=False)),
    "by channel": lambda: dynamic(nn.Linear(4, 2), config=quantization.per_channel_dynamic_qconfig),
    "float16": lambda: dynamic(nn.Linear(4, 2), config=quantization.float16_dynamic_qconfig),
    "LSTM": lambda: dynamic(nn.LSTM(4, 2)),
    "GRUCell": lambda: dynamic(nn.GRUCell(4, 2), cell),
    "Embedding": lambda: dynamic(
        nn.Embedding(3, 4), looked_up, quantization.float_qparams_weight_only_qconfig
    ),
    "four bits": four_bits,
    "static": static,
    "aware": lambda: Around(quantization_aware()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(deprecated|autograd kernel)")
@pytest.mark.parametrize("layer", QUANTIZED)
def test_a_quantized_layer_is_in_weights_files_checkpoints_and_averages(layer, tmp_path):
    def trainer_of(seed, **options):
        torch.manual_seed(seed)
        model = QUANTIZED[layer]()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return Trainer(model, optimizer, loss_fn, **options)

    def loss_fn(model, x):
        return model(x).mean() + model.first(x).square().mean()

    plain = trainer_of(0)
    for _ in range(3):
        plain.optimizer.zero_grad()
        loss_fn(plain.model, X).backward()
        plain.optimizer.step()
    for seed, steps in ((0, 2), (1, 3)):
        ema = ModelEmaHook(0.0, buffers="average")
        trained = trainer_of(seed, hooks=[ema], work_dir=tmp_path / "run")
        trained.fit([X], [X], max_iters=steps)
    trained.save_weights(tmp_path / "file")
    wanted = [plain.model.eval()(X).detach().numpy()]
    for path, options in (("file", {}), ("run", {}), ("run", {"ema": True})):
        twin = trainer_of(2)
        twin.model(X)  # observers get their shapes
        twin.load_weights(tmp_path / path, **options)
        equal(twin.predict([X]), wanted, path)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_is_saved(layout, tmp_path):
    def trainer_of(scale, **options):
        model = nn.Linear(4, 1)
        model.register_buffer("edges", (torch.eye(4) * scale).to_sparse(layout=layout))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return Trainer(model, optimizer, lambda it, x: it(it.edges @ x[:, 0]).mean(), **options)

    for scale, steps in ((2, 1), (3, 2)):
        hooks = [ModelEmaHook(0.5, buffers="average")]
        trained = trainer_of(scale, hooks=hooks, work_dir=tmp_path / "run")
        trained.fit([X], [X], max_iters=steps)
    trained.save_weights(tmp_path / "file")
    (twin := trainer_of(4)).load_weights(tmp_path / "file")
    assert twin.model.edges.layout == layout
    assert twin.model.edges.to_dense().tolist() == (torch.eye(4) * 2).tolist()


def test_a_file_that_lacks_a_layers_extra_state_is_refused_where_that_differs(tmp_path):
    class Tempered(nn.Linear):
        temperature = 1.0

        def get_extra_state(self):
            return {"temperature": self.temperature}

        def set_extra_state(self, state):
            self.temperature = state["temperature"]

    saved, twin = (Trainer(nn.Sequential(Tempered(1, 1)), None, None) for _ in range(2))
    saved.save_weights(tmp_path / "same")
    saved.model[0].temperature = 2.0
    saved.save_weights(tmp_path / "other")
    with pytest.raises(CheckpointError, match=r"another 0\._extra_state.*state_dict"):
        twin.load_weights(tmp_path / "other")
    twin.load_weights(tmp_path / "same")
    assert twin.model[0].weight.item() == saved.model[0].weight.item()
    optimizer = torch.optim.SGD(saved.model.parameters(), 0.1)
    run = Trainer(saved.model, optimizer, lambda model, x: model(x).mean(), work_dir=tmp_path / "r")
    run.fit([torch.ones(1, 1)], max_epochs=1)
    twin.load_weights(tmp_path / "r")
    assert twin.model[0].temperature == 2.0
