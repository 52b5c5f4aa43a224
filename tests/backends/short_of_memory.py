"""What test_out_of_memory.py runs in processes whose memory it may limit."""

import logging
import resource
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import psutil
import pytest

from hookcore import PerRank
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import layers
from hookcore.hooks import BackwardHook

SPARE_BYTES = 230 * 2**20
SHORT, LONG = 4, 1024
"""Tokens in a sample. One activation of a long batch has 128 MB, and a pass needs several."""


def batch(tokens, seed=0):
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(16, tokens, 4)).astype("f4")
    return x, np.sin(x[..., :2]), (draw.random((16, tokens)) < draw.random((16, 1))).astype("f4")


def loss_fn(model, batch):
    x, y, mask = batch
    return {"loss": (((model(x) - y) ** 2).sum(2) * mask).sum() / mask.sum(), "weight": mask.sum()}


def built(kit, dropout=0.0):
    model = kit.mlp(layers(4, 2048, 2), dropout=dropout)
    return model, kit.optimizer(model, "momentum", 0.001)


def trainer(kit, micro_batch="auto", dropout=0.0, **options):
    hooks = [BackwardHook(micro_batch=micro_batch)]
    return kit.trainer(*built(kit, dropout), loss_fn, hooks=hooks, seed=0, **options)


@contextmanager
def little_memory(spare=SPARE_BYTES):
    """It gives the list of the sizes that are logged."""
    before, sizes = resource.getrlimit(resource.RLIMIT_AS), []
    with mock.patch.object(
        logging.getLogger("hookcore"), "warning", lambda *it: sizes.append(it[2:])
    ):
        resource.setrlimit(
            resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare, before[1])
        )
        try:
            yield sizes
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)


def warm(kit, **options):
    """Threads and libraries take their memory before there is a limit."""
    kit = load_kit(kit) if isinstance(kit, str) else kit
    trainer(kit, **options).fit(PerRank([batch(64)]), PerRank([batch(64)]), max_epochs=1)
    return kit


def plain_losses(kit, batches):
    return kit.plain_loop(*built(kit), lambda *it: loss_fn(*it)["loss"], batches)


def in_training(backend, lengths):
    """The loss of a last, short batch shows the weights."""
    kit, data = warm(backend), [batch(it, at) for at, it in enumerate(lengths)]
    own = trainer(kit)
    with little_memory() as sizes:
        own.fit(data, max_epochs=1)
    assert sizes and {work for work, _ in sizes} == {"training"}
    found = own.evaluate([batch(SHORT)])["val/loss"]
    close(found, plain_losses(kit, [*data, batch(SHORT)])[-1], tolerance=1e-4)


def in_an_evaluation(backend):
    kit = warm(backend)
    own, data = trainer(kit), [batch(2 * LONG)]
    with little_memory() as sizes:
        found = own.evaluate(data)["val/loss"]
    assert sizes and {work for work, _ in sizes} == {"evaluation"}
    close(found, trainer(kit, None).evaluate(data)["val/loss"], tolerance=1e-4)


def and_then_a_resume(backend, folder):
    """With dropout, so that the size and the random state of the second try both show."""
    kit, data = warm(backend, dropout=0.1, work_dir=folder / "warm"), [batch(LONG), batch(SHORT)]
    with little_memory() as sizes:
        trainer(kit, dropout=0.1, work_dir=folder).fit(data, max_iters=1)
    resumed, planned = trainer(kit, dropout=0.1, work_dir=folder), trainer(kit, sizes[-1][1], 0.1)
    for it in (resumed, planned):
        it.fit(data, max_iters=2)
    assert resumed.resume_step == 1
    equal(resumed.get_weights(), planned.get_weights())


def without_the_option(backend):
    own, data = trainer(warm(backend), None), [batch(2 * LONG)]
    with little_memory(), pytest.raises(Exception, match='micro_batch="auto"'):
        own.fit(data, max_epochs=1)


def on_one_of_two_ranks(kit, rank):
    own, data = trainer(warm(kit)), PerRank([batch(LONG // 2, rank), batch(SHORT, rank)])
    with little_memory(SPARE_BYTES // 2) if rank else nullcontext() as sizes:
        own.fit(data, max_epochs=1)
    assert sizes or not rank
    return own.evaluate([batch(SHORT)])["val/loss"]
