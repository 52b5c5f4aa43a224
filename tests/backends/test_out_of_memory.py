"""`micro_batch="auto"` where memory really runs out, under a limit on the address space."""

import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import (
    dot_trainer,
    mean_output,
    mlp_trainer,
    rows,
    samples,
    squared_error,
)
from hookcore.conformance._ranks import Ranks
from hookcore.hooks import BackwardHook

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs RLIMIT_AS.")

BACKENDS = [
    pytest.param(it, marks=pytest.mark.xdist_group(f"ranks-{it}"))
    for it in ("torch", "paddle", "jax")
]


@pytest.fixture(scope="module")
def short():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        import short_of_memory

        yield short_of_memory


@pytest.fixture(scope="module", params=BACKENDS)
def apart(request, short):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda function, *more: pool.submit(function, request.param, *more).result(200)


def test_in_the_first_step(apart, short):
    apart(short.in_training, [short.LONG, short.SHORT])


def test_in_a_later_step_with_a_longer_batch(apart, short):
    apart(short.in_training, [short.SHORT, short.LONG])


def test_in_an_evaluation(apart, short):
    apart(short.in_an_evaluation)


def test_a_resume_goes_on_with_the_saved_size(apart, short, tmp_path):
    apart(short.and_then_a_resume, tmp_path)


def test_without_it_the_error_names_it(apart, short):
    apart(short.without_the_option)


@pytest.mark.parametrize("backend", BACKENDS)
def test_on_one_of_two_ranks(short, backend):
    kit = load_kit(backend)
    data = [
        tuple(map(np.concatenate, zip(short.batch(it, 0), short.batch(it, 1), strict=True)))
        for it in (short.LONG // 2, short.SHORT)
    ]
    wanted = short.plain_losses(kit, [*data, short.batch(short.SHORT)])[-1]
    # New processes, since the limit does not cover memory that earlier jobs have freed.
    with closing(Ranks(kit)) as ranks:
        ranks.send(short.on_one_of_two_ranks, [], False)
        close(ranks.results(), [wanted] * 2, tolerance=1e-4)


@pytest.mark.parametrize("backend", ["torch", "paddle"])
def test_a_second_try_starts_from_the_first_ones_statistics(backend):
    def fails_late(model, batch):
        loss = squared_error(model, batch)
        if batch[0].shape[0] > 4:
            raise MemoryError
        return loss

    def fit(micro_batch):
        hook, options = BackwardHook(2, micro_batch=micro_batch), {"loss_fn": fails_late}
        trainer = mlp_trainer(load_kit(backend), hook, dropout=0.3, batchnorm=True, **options)
        trainer.fit([samples(4), samples(8)], max_epochs=2)
        return trainer.get_weights()

    equal(fit("auto"), fit(4))


@pytest.mark.parametrize("backend", ["torch", "paddle"])
@pytest.mark.parametrize(("fails", "wanted"), [("the optimizer", [4]), ("any pass", [4, 2, 1])])
def test_what_cannot_be_tried_again_is_raised(backend, fails, wanted):
    def fail(*_):
        raise MemoryError

    def loss_fn(model, batch):
        sizes.append(batch.shape[0])
        return fail() if fails == "any pass" else mean_output(model, batch)

    sizes = []
    trainer = dot_trainer(load_kit(backend), BackwardHook(micro_batch="auto"), loss_fn=loss_fn)
    trainer.optimizer.step = fail
    with pytest.raises(MemoryError):
        trainer.fit(rows(1, size=4), max_epochs=1)
    assert sizes == wanted
