import functools
import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hookcore.backends.torch import Trainer
from hookcore.compat import forward_only
from hookcore.conformance._fixtures import On
from hookcore.hooks import LrHook


@pytest.fixture(scope="session")
def theirs(request, tmp_path_factory):
    """`theirs(system)` has the system's own classes. The wheels stay in pytest's cache."""
    cache = getattr(request.config, "cache", None)
    worker = getattr(request.config, "workerinput", {}).get("workerid", "main")
    folder = cache.mkdir(f"wheels-{worker}") if cache else tmp_path_factory.mktemp("wheels")
    load = runpy.run_path(str(Path(__file__).with_name("stock_sources.py")))["stock_classes"]
    return functools.cache(lambda system: load(system, folder))


@pytest.fixture(params=["theirs", "ours"])
def stock(request, monkeypatch):
    """The test module's system: its own classes, and then the dialect's of the same names."""
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # scepter's need a GPU for it
    if request.param == "ours":
        return importlib.import_module(f"hookcore.compat.{request.module.SYSTEM}")
    return request.getfixturevalue("theirs")(request.module.SYSTEM)


class Dot(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return (x * self.w).mean()


def loss_fn(model, batch):
    return model(batch["x"] if isinstance(batch, dict) else batch)


@pytest.fixture
def train(tmp_path):
    """SGD at 0.1 on `w`, whose gradient is the batch's value: by default four of 1 an epoch."""

    def train(
        *hooks, epochs=2, steps=None, scheduler=None, own_update=False, values=(1,) * 4, **more
    ):
        model, data = more.pop("model", None) or Dot(), more.pop("data", None)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, more.pop("momentum", 0))
        if scheduler == "halving":
            scheduler = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=1, gamma=0.5)
        scheduler, by = scheduler and scheduler(optimizer), more.pop("by", "manual")
        if load := more.pop("load", None):
            hooks += tuple(load(scheduler=scheduler))
        elif scheduler:
            hooks += (LrHook(scheduler=scheduler, by=by),)
        rates = On(1000, before_train_iter=lambda it: it.lr)
        val = more.pop("val", [torch.ones(1)])
        more = {
            "work_dir": tmp_path,
            "step_fn": forward_only(loss_fn) if own_update else None,
        } | more
        trainer = Trainer(model, optimizer, loss_fn, hooks=[*hooks, rates], **more)
        data = data or [torch.full([1], float(it)) for it in values]
        trainer.fit(data, val, max_epochs=None if steps else epochs, max_iters=steps)
        return SimpleNamespace(
            trainer=trainer,
            model=model,
            w=pytest.approx(model.w.item()),
            rates=pytest.approx(rates.seen),
        )

    train.Dot = Dot
    return train


@pytest.fixture
def names():
    return lambda folder, pattern: sorted(it.name for it in folder.glob(pattern))


@pytest.fixture
def scalars():
    """A TensorBoard folder's values of the first of `tags` that it has."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def scalars(folder, *tags):
        events = EventAccumulator(str(folder)).Reload()
        tag = next(it for it in tags if it in events.Tags()["scalars"])
        return pytest.approx([it.value for it in events.Scalars(tag)], abs=1e-6)

    return scalars
