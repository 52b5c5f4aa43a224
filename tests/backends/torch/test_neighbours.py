"""The direct messages between ranks on one machine, with a thread for each rank."""

import math
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

from hookcore.backends.torch._distributed.neighbours import connect


def connected(count, seconds=30, edit=lambda rank, value: value):
    slots, barrier = [None] * count, threading.Barrier(count, timeout=30)

    def join(rank):
        def all_gather(value):
            slots[rank] = edit(rank, value)
            barrier.wait()
            everyone = list(slots)
            barrier.wait()
            return everyone

        return connect(rank, count, all_gather, seconds)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(join, range(count)))


def test_all_get_the_largest_even_past_an_answer_that_nobody_wanted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path.parent))
    ranks = connected(3)
    for it in ranks:
        it.maximum_later([99])
    first = [it.maximum_later([at, -at, at == 1]) for at, it in enumerate(ranks)]
    second = [it.maximum_later([2**53 - at]) for at, it in enumerate(ranks)]
    assert [it() for it in second] == [[2**53]] * 3
    assert [it() for it in first] == [[2, 0, 1]] * 3
    assert not list(tmp_path.parent.glob("hookcore-*"))


@pytest.mark.parametrize("whose", range(3))
def test_a_nan_gives_all_the_same_answer(whose):
    sent = [
        it.maximum_later([math.nan if at == whose else at]) for at, it in enumerate(connected(3))
    ]
    assert len({repr(it()) for it in sent}) == 1


def test_a_rank_that_is_late_out_of_step_or_gone_is_an_error():
    one, other = connected(2, seconds=0.05)
    answer = one.maximum_later([1])
    with pytest.raises(RuntimeError, match="for rank 1"):
        answer()
    other.maximum_later([1, 2])
    with pytest.raises(RuntimeError, match="out of step"):
        answer()
    one, other = connected(2)
    del other
    with pytest.raises(RuntimeError, match="Rank 1 has ended"):
        one.maximum_later([1])()


def test_none_connects_if_one_is_on_another_machine():
    def elsewhere(rank, value):
        return f"{value}-elsewhere" if rank == 1 and isinstance(value, str) else value

    assert connected(3, edit=elsewhere) == [None] * 3


_THROUGH_GLOO = """
import sys, torch
from hookcore.backends.torch import _ranks
from hookcore.backends.torch._distributed import neighbours
rank, neighbours._MOST_RANKS = int(sys.argv[1]), 1
torch.distributed.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
ranks = _ranks.TorchRanks()
later = ranks.maximum_later([rank, -rank])
print(ranks._neighbours, ranks.maximum([rank + 0.5]), later())
"""


def test_ranks_that_are_no_neighbours_agree_through_gloo(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(rank):
        command = [sys.executable, "-c", _THROUGH_GLOO, str(rank), (tmp_path / "store").as_uri()]
        return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout

    with ThreadPoolExecutor(2) as pool:
        lines = [it.splitlines()[-1] for it in pool.map(run, range(2))]
    assert lines == ["None [1.5] [1.0, 0.0]"] * 2
