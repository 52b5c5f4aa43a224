"""What trains in one process trains alike in two, under PyTorch's and Paddle's wrappers."""

from contextlib import closing
from pathlib import Path

import pytest

from hookcore.conformance import load_kit
from hookcore.conformance._expect import close, equal
from hookcore.conformance._ranks import Ranks, on_ranks


@pytest.fixture
def replicated(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    import replicated

    return replicated


def on(backend, *more):
    return pytest.param(backend, *more, marks=pytest.mark.xdist_group(f"ranks-{backend}"))


BOTH = [
    "unfrozen_by_a_hook",
    "frozen_by_a_hook",
    "left_out_of_the_optimizer",
    "a_tensor_outside_the_model",
    "a_branch_that_one_batch_takes",
    "recomputed_activations",
    "one_trainer_after_another",
    "two_losses_that_freeze_each_others_part",
    "more_metrics_than_travel_with_the_gradients",
    "unfrozen_under_the_users_wrapper",
    "tensors_outside_the_users_wrapper",
    "unfrozen_between_the_users_wrapper_and_the_trainer",
]
TORCH = [
    "added_to_the_optimizer",
    "swapped_in_the_optimizer",
    "an_earlier_trainer_collected_during_backward",
    "a_sparse_embedding_that_some_batches_skip",
    "tensors_outside_a_sharded_model",
]


@pytest.mark.parametrize(
    ("backend", "case"),
    [on("torch", it) for it in BOTH + TORCH] + [on("paddle", it) for it in BOTH],
)
def test_two_ranks_match_one(replicated, backend, case):
    kit, train = load_kit(backend), getattr(replicated, case)
    first, second = on_ranks(kit, train)
    equal(second, first, "rank 1's results")
    close(first, train(kit, 0), tolerance=1e-5)


@pytest.mark.parametrize(
    ("backend", "case"),
    [on("torch", "converted_too_late"), on("paddle", "a_sparse_paddle_embedding")],
)
def test_what_cannot_be_averaged_is_refused(replicated, backend, case):
    on_ranks(load_kit(backend), getattr(replicated, case))


@pytest.mark.parametrize("backend", [on("torch"), on("paddle")])
def test_subsets_that_overlap_in_part_are_refused(replicated, backend):
    on_ranks(load_kit(backend), replicated.split_at_random)


@pytest.mark.parametrize("backend", [on("torch"), on("paddle")])
def test_the_private_look_into_the_users_wrapper(replicated, backend):
    found = on_ranks(load_kit(backend), replicated.what_the_users_wrapper_averages)
    assert found == [[True, False, True]] * 2


@pytest.mark.parametrize("backend", [on("torch"), on("paddle")])
def test_unclear_sizes_that_differ_between_ranks_are_refused(replicated, backend):
    on_ranks(load_kit(backend), replicated.unclear_sizes)


@pytest.mark.parametrize("backend", [on("torch"), on("paddle")])
def test_an_iteration_adds_one_message_to_the_gradients(replicated, backend):
    each = 2 if backend == "paddle" else 1  # on a CPU, Paddle's ranks also meet before gloo's part
    found = on_ranks(load_kit(backend), replicated.messages_besides_the_gradients)
    assert found == [[0, each, 2 * each]] * 2


@pytest.mark.parametrize("backend", [on("torch"), on("paddle")])
def test_three_ranks_resume_bit_for_bit(replicated, backend, tmp_path):
    """With two, the order in which the ranks' numbers are added cannot matter."""
    with closing(Ranks(load_kit(backend), world_size=3)) as ranks:
        ranks.send(replicated.unbroken_and_resumed, [tmp_path], False)
        for unbroken, resumed in ranks.results():
            equal(resumed, unbroken)
        if backend == "torch":
            ranks.send(replicated.resumed_under_the_users_ddp, [tmp_path], False)
            ranks.results()
