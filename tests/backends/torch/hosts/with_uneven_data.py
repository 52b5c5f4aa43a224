"""One of two processes whose data does not divide evenly: `python with_uneven_data.py FOLDER`."""

import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from jobs import TransformersJob, samples
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler
from torchmetrics import MeanSquaredError
from torchmetrics.classification import BinaryAccuracy

from hookcore import UnsupportedError
from hookcore.backends.torch.lightning import HookCallback
from hookcore.conformance._expect import close, equal
from hookcore.conformance.kits.hosts.transformers_kit import TransformersKit
from hookcore.hooks import CheckpointHook, MetricHook

FOLDER, ROWS = Path(sys.argv[1]), range(1, 8)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.w, self.rows = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch):
        self.rows += batch.tolist()
        return self.w * 1

    def validation_step(self, batch):
        return {
            "rows": batch,
            "listed": batch.tolist(),
            "flat": batch.repeat_interleave(2),
            "sum": batch.sum(),
            "is odd": batch % 2,
            "ones": torch.ones_like(batch),
        }

    def configure_optimizers(self):
        self.steps = self.trainer.estimated_stepping_batches
        return torch.optim.SGD([self.w], 1.0)


class OnDevice:
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (it.to("cpu") for it in self.batches)


class InOrder(BatchSampler):
    """Lightning gives a subclass its DistributedSampler."""


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def host(callback, **options):
    return pl.Trainer(
        callbacks=[callback],
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        plugins=[TorchElasticEnvironment()],
        default_root_dir=FOLDER,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def score(data, *keys, metric=sum):
    callback = HookCallback([MetricHook(metric, keys, name="score")])
    host(callback).validate(Module(), data, verbose=False)
    return callback.trainer.metrics.latest("val/score")


def check_that_each_sample_counts_once():
    for size in (2, 3):
        own = DataLoader(ROWS, size, sampler=DistributedSampler(ROWS, shuffle=False))
        in_batches = InOrder(SequentialSampler(ROWS), size, drop_last=False)
        for data in (
            DataLoader(ROWS, size),
            DataLoader(ROWS, batch_sampler=in_batches),
            OnDevice(own),
        ):
            equal([score(data, "rows"), score(data, "listed")], [28, 28])
        close(score(own, "is odd", "ones", metric=BinaryAccuracy()), 4 / 7)
    equal([score(DataLoader(ROWS, 1), "flat"), score(DataLoader(ROWS, 1), "sum")], [56, 28])
    equal(score(DataLoader(range(8), 3), "flat"), 56)
    for key in ("flat", "sum"):
        with pytest.raises(UnsupportedError, match="on its first axis"):
            score(DataLoader(ROWS, 2), key)
    backwards = Backwards(SequentialSampler(ROWS), 2, drop_last=False)
    with pytest.raises(UnsupportedError, match="not known in which batch"):
        score(DataLoader(ROWS, batch_sampler=backwards), "rows")


def check_the_number_of_steps():
    callback, module = HookCallback([CheckpointHook(1, keep=9)]), Module()
    host(callback, max_epochs=2).fit(module, callback.wrap(DataLoader(range(12), 2, shuffle=True)))
    equal([module.steps, callback.trainer.step], [6, 6])
    return [it for own in callback.trainer.all_gather(module.rows[:2]) for it in own]


def check_a_resume_on_one_process(seen):
    callback, module = HookCallback([CheckpointHook(99)]), Module()
    native = pl.Trainer(
        max_epochs=2, callbacks=[callback], accelerator="cpu", default_root_dir=FOLDER / "alone"
    )
    data = callback.wrap(DataLoader(range(12), 2, shuffle=True))
    native.fit(module, data, ckpt_path=FOLDER / "checkpoints/step-00000001.ckpt")
    equal([sorted(seen + module.rows[:8]), sorted(module.rows[8:])], [[*range(12)]] * 2)
    equal([native.global_step, callback.trainer.step], [11, 11])


def check_transformers():
    """The second rank's last batch has nothing but repeats."""
    nine = samples(9, 2)
    hook = MetricHook(MeanSquaredError(), ["logits", "labels"], name="error")
    job = TransformersJob(FOLDER / "out", [hook], val=nine, ddp_backend="gloo")
    job.evaluate()
    wanted = job.net(**next(iter(DataLoader(nine, 9))))["loss"].item()
    close(job.trainer.metrics.latest("val/error"), wanted)


TransformersKit().join_ranks()
check_that_each_sample_counts_once()
check_transformers()
first_rows = check_the_number_of_steps()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
if os.environ.pop("RANK") == "0":
    for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"):
        del os.environ[name]
    check_a_resume_on_one_process(first_rows)
