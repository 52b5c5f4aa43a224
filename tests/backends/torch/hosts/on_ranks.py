"""One of two processes that run the job in both hosts: `python on_ranks.py FOLDER`."""

import os
import sys
from pathlib import Path

import pytest
import torch
from jobs import VAL, LightningJob, TransformersJob
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

from hookcore import Hook, UnsupportedError
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, Saves, at_step
from hookcore.conformance.kits.hosts.transformers_kit import TransformersKit
from hookcore.hooks import MetricHook, ModelEmaHook, PredictionWriterHook

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])


class Own(Saves, Hook):
    saved = ("seen",)

    def before_run(self, trainer):
        self.seen = []

    def after_train_iter(self, trainer):
        self.seen += trainer.batch["x"][:, 0].tolist()


def check(kind, **options):
    def job(name, hooks, **more):
        if kind is LightningJob:
            more["plugins"] = [TorchElasticEnvironment()]
        return kind(FOLDER / f"{kind.__name__}-{name}", hooks, shuffle=True, **options, **more)

    def on_rank_1(step, request):
        return at_step(step, lambda it: RANK and getattr(it, request)())

    def hooks():
        return [
            Own(),
            ModelEmaHook(0.5, evaluate=False),
            MetricHook(len, "labels", name="count"),
            On(before_update=lambda it: it.grad_norm()),
            *map(on_rank_1, (1, 2, 5), ("request_eval", "request_checkpoint", "request_stop")),
        ]

    first, second = hooks(), hooks()
    run = job("unbroken", first, dropout=0.3, epochs=4).fit()
    trainer = run.trainer
    equal([trainer.step, trainer.history.steps["val/loss"]], [5, [1, 3, 5]])
    equal([list(run.checkpoints()), trainer.history["val/count"]], [[2], [7.0] * 3])
    equal(*trainer.all_gather([run.weights(), dict(trainer.history)["val/loss"], first[3].seen]))
    assert len({it for own in trainer.all_gather(first[0].seen[:12]) for it in own}) == 24
    with torch.no_grad():  # the host's mean counts the sample that pads the set
        errors = (
            run.net.eval()(**(batch := next(iter(DataLoader(VAL, 7)))))["logits"] - batch["labels"]
        ) ** 2
    padded = torch.cat([errors, errors[:1]])
    shares = (4, 4) if kind is LightningJob else (4, 3)  # transformers weighs by the real samples
    wanted = (shares[0] * padded[:4].mean() + shares[1] * padded[4:].mean()) / sum(shares)
    close(trainer.history["val/loss"][-1], wanted.item())

    resumed = job("resumed", second, dropout=0.3, epochs=4).fit(run.checkpoints()[2])
    equal([resumed.weights(), second[0].seen], [run.weights(), first[0].seen])

    unwrapped = {"wrap": False} if kind is LightningJob else {}
    norms = On(before_update=lambda it: it.grad_norm())
    equal(job("a", [norms], **unwrapped).fit().weights(), job("b", None).fit().weights())
    if kind is LightningJob:
        try:
            job("frozen", [On(before_run=lambda it: it.set_trainable("layers.0", False))]).fit()
        except UnsupportedError as refusal:
            assert "find_unused_parameters" in str(refusal)
        else:
            raise AssertionError("DistributedDataParallel would have missed a gradient.")
        with pytest.raises(UnsupportedError, match="out of order"):
            job("predicted", [PredictionWriterHook(FOLDER / "out")]).predict()


TransformersKit().join_ranks()
check(LightningJob, strategy="ddp", devices=2)
check(TransformersJob, ddp_backend="gloo")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
