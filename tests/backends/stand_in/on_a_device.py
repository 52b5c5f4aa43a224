"""What test_stand_in.py runs in the process that has the stand-in device."""

import functools
import time
from unittest import mock

import numpy as np
import pytest
import torch
from stand_in_kit import StandInKit
from torch import nn

from hookcore.backends.torch._step import _bring_along
from hookcore.backends.torch._tensors import TorchTensors
from hookcore.conformance import all_scenarios
from hookcore.conformance._fixtures import On, dot_trainer, layers, samples
from hookcore.hooks import BackwardHook, FingerprintHook, LogHook, ModelEmaHook, RollbackHook

kit = functools.cache(StandInKit)


def outcome_of(name):
    return next(it for it in all_scenarios() if it.name == name).run(kit())


def per_token(model, batch):
    x, y, mask = batch
    return {"loss": (((model(x) - y) ** 2).sum(1) * mask).sum() / mask.sum(), "weight": mask.sum()}


def waits_in_each_step(folder, extra):
    """Of the steps 3 to 8. The first has set things up, and the tenth is reported."""
    counts = On(before_train_iter=lambda _: kit().waits.total())
    backward = BackwardHook(2, clip_norm=1, skip_nonfinite=extra == "skip_nonfinite")
    hooks = [counts, backward, ModelEmaHook(), FingerprintHook(), LogHook(every=10)]
    hooks += [RollbackHook()] * (extra == "rollback")
    model, precision = (
        kit().mlp(layers(4, 8, 2), dropout=0.1),
        "fp16" if extra == "fp16" else "fp32",
    )
    options = {"hooks": hooks, "work_dir": folder, "precision": precision}
    trainer = kit().trainer(model, kit().optimizer(model, "adamw", 0.01), per_token, **options)
    assert trainer.device == kit().device
    trainer.fit([(*samples(4), np.array([1, 0, 1, 1], "f4"))] * 20, max_epochs=1)
    return np.diff(counts.seen)[2:8].tolist()


def prefetch_survives_a_loader_that_fills_the_same_memory():
    memory = torch.zeros(1, 1).to(kit().device)
    seen = On(before_train_iter=lambda it: time.sleep(0.002) or it.batch.item())
    with mock.patch.object(TorchTensors, "peak_memory", lambda _: 1):  # as on a GPU
        dot_trainer(kit(), seen).fit(map(memory.fill_, range(80)), max_epochs=1, prefetch=4)
    assert seen.seen == list(range(80))


def a_void_batch_spoils_no_gradient_of_its_window():
    def loss_fn(model, batch):
        ids, mask = batch
        return {"loss": (model(ids)[:, 0] * mask).sum() / mask.sum(), "weight": mask.sum()}

    model = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    data = [(np.arange(2), np.array(mask, "f4")) for mask in ([1, 1], [0, 0], [1, 0])]
    kit().trainer(model, optimizer, loss_fn, hooks=[BackwardHook(3)]).fit(data, max_epochs=1)
    assert model.weight.cpu()[:, 0].tolist() == pytest.approx([-2 / 3, -1 / 3])
    assert not model.weight._backward_hooks


def a_column_of_labels_has_a_digest():
    digests = dot_trainer(kit()).digests()
    columns = [kit().tensor(np.array(it))[:, None].T.T for it in ([1, 2], [1, 2], [2, 1])]
    [[first, same, other]] = digests.read([digests.of_batches(columns)])
    assert first == same != other


def a_parameter_outside_the_model_follows_it():
    outside = nn.Parameter(torch.tensor(2.0))
    _bring_along([outside], kit().device)
    (outside * kit().tensor(np.ones(3, "f4"))).sum().backward()
    assert (outside.device, outside.item(), outside.grad.item()) == (kit().device, 2, 3)
