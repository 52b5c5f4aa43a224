"""Four ranks on a mesh give one process's result, and a checkpoint moves between layouts."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from hookcore import HookcoreWarning
from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._ranks import Ranks

pytestmark = pytest.mark.xdist_group("meshes")

DATA_RANKS = {
    "tensor": [0, 0, 0, 0],
    "2d": [0, 0, 1, 1],
    "2d across": [0, 1, 0, 1],
    "copies": [0, 0, 1, 1],
    "sequence": [0, 0, 1, 1],
    "hybrid": [0, 1, 2, 3],
}


@pytest.fixture(scope="module")
def meshes():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        import on_meshes

        yield on_meshes


@pytest.fixture(scope="module")
def on_four(meshes):
    running = []

    def call(function, *arguments):
        running[:] = running or [Ranks(load_kit("torch"), world_size=4)]
        try:
            running[0].send(function, arguments, False)
            return running[0].results()
        except BaseException:
            running.pop().close()  # the others may be stuck
            raise

    yield call
    for ranks in running:
        ranks.close()


def check(found, wanted):
    for name, it in zip(("weights", "average", "loss"), wanted, strict=True):
        close(found[name], it, name)
    assert found["count"] == 46


@pytest.mark.parametrize("layout", DATA_RANKS)
def test_four_ranks_match_a_plain_loop(meshes, on_four, layout):
    wanted, data_ranks = meshes.plain_loop(8), DATA_RANKS[layout]
    for found, data_rank in zip(on_four(meshes.train, layout, 8), data_ranks, strict=True):
        check(found, wanted)
        assert found["data rank"] == (data_rank, max(data_ranks) + 1)


def test_tensor_parallelism_draws_one_processs_masks(meshes, on_four):
    for found in on_four(meshes.train, "tensor", 8, None, 0.3):
        check(found, meshes.plain_loop(8, dropout=0.3))


@pytest.mark.parametrize("layout", ["tensor", "2d", "copies", "hybrid"])
def test_a_resume_with_dropout_is_exact(meshes, on_four, layout, tmp_path):
    unbroken = on_four(meshes.train, layout, 5, None, 0.3)
    on_four(meshes.train, layout, 1, tmp_path, 0.3)
    for found, wanted in zip(
        on_four(meshes.train, layout, 5, tmp_path, 0.3), unbroken, strict=True
    ):
        equal(found, wanted | {"resumed at": 1})
        equal(found["weights"], unbroken[0]["weights"])


def test_a_checkpoint_moves_between_any_two_layouts(meshes, on_four, tmp_path):
    layouts = [None, "tensor", "2d", "hybrid"]
    tour = [layouts[it] for it in (0, 1, 2, 3, 0, 2, 1, 3, 1, 0, 3, 2, 0)]
    assert len(set(pairwise(tour))) == 12
    for step, layout in enumerate(tour, 1):
        if layout is None:
            found = meshes.train(load_kit("torch"), 0, None, step, tmp_path)
        else:
            found = on_four(meshes.train, layout, step, tmp_path)[-1]
        check(found, meshes.plain_loop(step))
        assert (found["resumed at"] or 0) == step - 1


@pytest.mark.parametrize("kind", ["arrays", "loader", "list"])
def test_partners_get_the_same_samples_without_any_seed(meshes, on_four, kind):
    first, its_partner, second, the_last = on_four(meshes.seen_from, "2d", kind)
    assert (first, second) == (its_partner, the_last) and sorted(first + second) == [*range(12)]


@pytest.mark.parametrize("kind", ["arrays", "loader", "stream"])
def test_under_tensor_parallelism_alone_each_rank_gets_all(meshes, on_four, kind):
    first, *others = on_four(meshes.seen_from, "tensor", kind)
    assert others == [first] * 3 and sorted(first) == [*range(12)]


def test_each_prediction_comes_once(meshes, on_four, tmp_path):
    wanted = meshes.network()(torch.tensor(meshes.X)).detach().numpy()
    for found, files in on_four(meshes.predicted, tmp_path):
        np.testing.assert_allclose(found, wanted, atol=1e-12)
        assert files == [f"batch-{it:09d}.npz" for it in range(5)]


def test_partners_with_different_batches_are_refused(meshes, on_four):
    on_four(meshes.given_different_batches)


@pytest.mark.parametrize("scheme", ["pipeline", "unequal stages", "half a mesh", "megatron"])
def test_other_schemes_are_refused_before_any_weight_changes(meshes, on_four, scheme):
    on_four(meshes.refused, scheme)


def test_micro_batch_evens_out_the_passes_of_a_sharded_model(meshes, on_four):
    for found in on_four(meshes.in_parts_of_unequal_number):
        close(found, meshes.plain_loop(1)[0])


def test_the_example_learns_and_goes_on_in_one_process(meshes, on_four, tmp_path):
    on_four(meshes.the_example, tmp_path, 4)
    with pytest.warns(HookcoreWarning, match="was 2 and is 1"):
        assert meshes.the_example(None, 0, tmp_path, 30) > 0.95


def test_shards_outside_the_model_are_not_taken_for_copies(meshes, on_four):
    for found in on_four(meshes.with_a_sharded_head_outside_the_model):
        close(found, meshes.plain_loop(2)[0])
