from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookcore import ArrayLoader, ConfigError
from hookcore._data.arrays import share_of


@given(st.integers(0, 40), st.integers(1, 9), st.booleans(), st.booleans())
def test_each_sample_comes_once(count, size, shuffle, drop_last):
    loader = ArrayLoader(np.arange(count), size, shuffle=shuffle, drop_last=drop_last)
    batches = list(loader)
    seen = [int(it) for batch in batches for it in batch]
    assert len(batches) == len(loader)
    assert len(set(seen)) == len(seen) == (count - count % size if drop_last else count)


@given(st.integers(1, 30), st.integers(1, 8))
def test_ranks_share_a_batch_evenly(count, world_size):
    shares = [share_of(list(range(count)), rank, world_size) for rank in range(world_size)]
    if count < world_size:
        assert shares == [list(range(count))] * world_size
    else:
        assert [it for share in shares for it in share] == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_each_pass_takes_the_next_epochs_order():
    loader = ArrayLoader(np.arange(20), 20, shuffle=True)
    first, second = next(iter(loader)), next(iter(loader))
    loader.set_epoch(0)
    assert first.tolist() == next(iter(loader)).tolist() != second.tolist()


def test_structure_is_kept_and_batches_are_copies():
    pair, data = namedtuple("Pair", "x y"), np.zeros(4)
    [batch] = ArrayLoader({"b": pair(data, data), "a": [data]}, 4)
    batch["b"].x[:] = 1
    assert list(batch) == ["b", "a"] and isinstance(batch["a"], list)
    assert not data.any()


@pytest.mark.parametrize(
    ("arrays", "size", "message"),
    [
        ((np.zeros(3), np.zeros(4)), 2, r"lengths \[3, 4\]"),
        ([1, 2, 3], 2, "numpy.asarray"),
        (np.zeros(3), 0, "batch_size"),
    ],
)
def test_bad_input(arrays, size, message):
    with pytest.raises(ConfigError, match=message):
        ArrayLoader(arrays, size)
