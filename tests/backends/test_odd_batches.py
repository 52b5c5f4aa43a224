"""Arrays as data files give them, and tensors that are not dense, on PyTorch and Paddle."""

import numpy as np
import paddle
import pytest
import torch

from hookcore import CheckpointError, ConfigError
from hookcore.backends import paddle as paddle_backend
from hookcore.backends import torch as torch_backend
from hookcore.hooks import BackwardHook, ThroughputHook


def on_torch(total, **options):
    model = torch.nn.ParameterList([torch.ones(())])
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    loss_fn = lambda it, batch: it[0] * total(batch[0])  # noqa: E731
    return torch_backend.Trainer(model, optimizer, loss_fn, **options)


def on_paddle(total):
    model = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(1.0), bias_attr=False)
    optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
    loss_fn = lambda it, batch: it.weight.sum() * total(batch[0])  # noqa: E731
    return paddle_backend.Trainer(model, optimizer, loss_fn)


def loss_of(trainer, field):
    return trainer.fit([(field, np.ones(2))], max_epochs=1)["train/loss"]


ARRAYS = {it: np.array([1, 2], it) for it in ("u4", "u8", ">f4", ">f8", ">i2", ">u2", "g")}
ARRAYS["a field"] = np.array([(0, 1), (0, 2)], "i1,f4")["f1"]


@pytest.mark.parametrize("name", ARRAYS)
def test_any_array_of_numbers(name):
    assert loss_of(on_torch(lambda it: it.float().sum()), ARRAYS[name]) == [3]
    assert loss_of(on_paddle(lambda it: it.astype("float32").sum()), ARRAYS[name]) == [3]


def test_a_jagged_tensor_on_torch():
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    assert loss_of(trainer := on_torch(lambda it: it.values().sum()), jagged) == [3]
    assert trainer.to_numpy(jagged).tolist() == [[1, 0], [1, 1]]  # as for a batch's checksum


def test_a_sparse_tensor_on_paddle():
    sparse = paddle.eye(2).to_sparse_coo(2)
    assert loss_of(trainer := on_paddle(lambda it: it.values().sum()), sparse) == [2]
    assert trainer.to_numpy(sparse).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "field",
    [
        lambda it: torch.sparse_coo_tensor([[0], [1]], [it], (2, 10**12), check_invariants=True),
        lambda it: torch.nested.nested_tensor(
            [torch.zeros(3), torch.tensor([it])], layout=torch.jagged
        ),
    ],
)
def test_data_that_is_not_dense_is_told_from_other_data(field, tmp_path):
    def loss(value):
        total = lambda it: it.values().sum() if it.is_nested else it.sum()  # noqa: E731
        trainer = on_torch(total, work_dir=tmp_path, hooks=[ThroughputHook(flops=1)])
        return loss_of(trainer, field(value))

    assert [loss(3.0), loss(3.0)] == [[3], [3]]
    with pytest.raises(CheckpointError, match="other data"):
        loss(4.0)


def test_micro_batch_names_a_sparse_tensor():
    trainer = on_torch(torch.sum, hooks=[BackwardHook(micro_batch=1)])
    with pytest.raises(ConfigError, match="it holds a sparse tensor"):
        loss_of(trainer, torch.eye(2).to_sparse())
