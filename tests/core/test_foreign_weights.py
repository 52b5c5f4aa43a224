"""load_weights on the files of cpu, modelscope, scepter and paddle.Model."""

import collections
import os
import pickle

import numpy as np
import paddle
import pytest
import torch

from hookcore import CheckpointError
from hookcore.backends import paddle as on_paddle
from hookcore.backends import torch as on_torch


class Planted(dict):
    """Loading it as a pickle makes a folder."""

    def __reduce__(self):
        return (
            os.mkdir,
            (self["path"],),
            {"state": collections.deque([1])},
            None,
            iter(self.items()),
        )


def network():
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    )
    model(torch.randn(4, 3))
    model[0].weight.data = torch.randn(4, 3)[1:].T  # an offset, and strides of its own
    return model.append(torch.nn.Linear(3, 2).bfloat16())


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda it, own: {"epoch": 1, "model": it, "metric_storage": own}, id="cpu"),
        pytest.param(lambda it, own: it, id="modelscope"),
        pytest.param(lambda it, own: {"meta": {"rng": np.arange(3)}, "state_dict": it}, id="older"),
        pytest.param(
            lambda it, own: {
                "total_iters": collections.defaultdict(int, train=3),
                "state_dict": it,
            },
            id="scepter",
        ),
        pytest.param(
            lambda it, own: {
                "model": {at: {k[2:]: v for k, v in it.items() if k[0] == at} for at in "0123"}
            },
            id="scepter by module",
        ),
        pytest.param(lambda it, own: {f"module.{k}": v for k, v in it.items()}, id="wrapped"),
    ],
)
def test_pytorch_files(tmp_path, layout):
    saved, model = network().state_dict(), network()
    torch.save(layout(saved, Planted(path=str(tmp_path / "ran"))), tmp_path / "old.pth")
    on_torch.Trainer(model, None, None).load_weights(tmp_path / "old.pth")
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["final", "final.pdparams"])
def test_paddle_files(tmp_path, name):
    old, new = (
        paddle.nn.Sequential(paddle.nn.Linear(3, 3), paddle.nn.BatchNorm1D(3)) for _ in "ab"
    )
    old(paddle.randn([4, 3]))
    paddle.Model(old).save(str(tmp_path / "final"))
    on_paddle.Trainer(new, None, None).load_weights(tmp_path / name)
    for key, tensor in old.state_dict().items():
        assert (new.state_dict()[key] == tensor).all(), key


def test_a_paddle_file_runs_no_code(tmp_path):
    stored = {"weight": np.ones((1, 1), "f4"), "own": Planted(path=str(tmp_path / "ran"))}
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(stored, 2))
    trainer = on_paddle.Trainer(paddle.nn.Linear(1, 1, bias_attr=False), None, None)
    trainer.load_weights(tmp_path / "a.pdparams")
    assert trainer.get_weights()["weight"] == 1 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda it: torch.save(torch.nn.Linear(3, 3), it), "pickled Linear"),
        (lambda it: torch.save({"meta": {"rng": torch.ones(1)}}, it), "no weights, only meta"),
        (lambda it: torch.save({}, it, _use_new_zipfile_serialization=False), r"PyTorch 1\.5"),
        (lambda it: paddle.save(paddle.nn.Linear(3, 3).state_dict(), str(it)), "paddle weights"),
        (lambda it: it.write_bytes(b"PK\3\4 and no more"), "cannot be read"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises(CheckpointError, match=message):
        on_torch.Trainer(torch.nn.Linear(3, 3), None, None).load_weights(tmp_path / "file")


def _two_layers(backend, seed):
    torch.manual_seed(seed), paddle.seed(seed)
    nn, trainer = (
        (torch.nn, on_torch.Trainer) if backend == "torch" else (paddle.nn, on_paddle.Trainer)
    )
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))
    return trainer(model, None, None)


@pytest.mark.parametrize("order", [1, -1])
def test_linear_layers_compute_the_same_in_the_other_framework(tmp_path, order):
    writer, reader = map(_two_layers, ["torch", "paddle"][::order], [1, 2])
    writer.save_weights(tmp_path / "file.safetensors")
    reader.load_weights(tmp_path / "file.safetensors")
    first, second = (it.predict([np.arange(4)])[0] for it in (writer, reader))
    np.testing.assert_allclose(first, second, atol=1e-6)
