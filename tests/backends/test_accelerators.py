"""The branches for an accelerator: on the meta device, and on a GPU where there is one."""

import atexit
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from hookcore.backends.torch import Trainer, _ranks
from hookcore.backends.torch._tensors import TorchTensors, choose_device
from hookcore.conformance._fixtures import On
from hookcore.engine import EngineOptions
from hookcore.hooks import BackwardHook, ModelEmaHook

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


class Seen(Exception):
    pass


def test_an_update_on_another_device_never_reads_it():
    """Reading a meta tensor raises, so this also shows that the host does not wait."""

    def stop(trainer):
        if trainer.step == 2:
            raise Seen(trainer.outputs["loss"].device.type, ema.weights()["weight"].device.type)

    model, ema = nn.Linear(2, 1, device="meta"), ModelEmaHook()
    hooks = (
        BackwardHook(accumulate=2, clip_norm=1.0, clip_value=1.0),
        ema,
        On(after_train_iter=stop),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    trainer = Trainer(model, optimizer, lambda it, x: it(x["x"]).mean(), hooks=hooks, device="meta")
    with pytest.raises(Seen) as seen:
        trainer.fit([{"x": np.ones((3, 2))}] * 4, max_epochs=1)
    assert seen.value.args == ("meta", "meta")


def test_integers_are_not_narrowed_to_the_type_of_a_loss():
    for half, count in ((torch.bfloat16, 1001), (torch.float16, 70_000)):
        row = [torch.tensor(count), torch.tensor(0.5, dtype=half)]
        assert TorchTensors(torch.device("cpu")).read_in_bulk([row]) == [[count, 0.5]]


def test_only_a_slice_itself_is_pinned():
    pinned = []

    def pin(tensor):
        pinned.append(tensor.untyped_storage().nbytes())
        return mock.Mock()

    with mock.patch.object(torch.Tensor, "pin_memory", pin):
        batch = torch.zeros(100, 1000)[:, :2], torch.zeros(1).expand(50)
        TorchTensors(torch.device("cuda", 0)).to_device(batch)
    assert pinned == [800, 200]


@pytest.mark.parametrize(("held", "count", "wanted"), [(0, 8, 3), (5, 8, 5), (0, 1, 0)])
def test_a_model_on_the_first_gpu_goes_to_the_local_ranks(monkeypatch, held, count, wanted):
    monkeypatch.setenv("LOCAL_RANK", "3")
    parameter = mock.Mock(device=torch.device("cuda", held))
    model = mock.Mock(["parameters"], parameters=lambda: iter([parameter]))
    with mock.patch.multiple(torch.accelerator, device_count=lambda: count, set_device_index=id):
        assert choose_device(model, EngineOptions()) == torch.device("cuda", wanted)


def test_a_rank_that_has_failed_does_not_wait_to_leave(monkeypatch):
    monkeypatch.setattr(_ranks.TorchRanks, "has_failed", False)
    monkeypatch.delattr("sys.last_value", raising=False)
    with mock.patch.object(_ranks, "dist") as dist, mock.patch.object(atexit, "register"):
        _ranks._leave()
        _ranks.TorchRanks.abandon(mock.Mock())
        _ranks._leave()
    assert dist.destroy_process_group.call_count == 1


@needs_gpu
def test_slices_and_packed_sequences_reach_the_gpu():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    batch = torch.arange(6.0).view(2, 3)[:, :1], torch.ones(1).expand(2), packed
    sliced, expanded, packed = TorchTensors(torch.device("cuda", 0)).to_device(batch)
    assert (sliced.tolist(), expanded.tolist()) == ([[0], [3]], [1, 1])
    assert (sliced.is_cuda, packed.data.is_cuda, packed.batch_sizes.is_cuda) == (True, True, False)


@needs_gpu
def test_parameters_on_two_devices_are_clipped_together():
    model = nn.ParameterList([torch.zeros(1, device=it) for it in ("cuda", "cpu")])
    optimizer, hooks = torch.optim.SGD(model.parameters(), 1), [BackwardHook(clip_norm=1)]
    trainer = Trainer(
        model, optimizer, lambda it, x: 3 * it[0].sum() + 4 * it[1].sum(), hooks=hooks
    )
    trainer.fit([torch.ones(1)], max_epochs=1)
    assert [it.item() for it in model] == pytest.approx([-0.6, -0.8])
