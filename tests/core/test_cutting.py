"""The batches that `micro_batch` cuts, and those that it refuses."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from hookcore import ConfigError
from hookcore._data.cutting import cut
from hookcore.conformance._expect import equal

X = np.arange(10).reshape(5, 2)
Pair = namedtuple("Pair", "x y")


def test_parts_are_as_equal_as_can_be():
    assert [len(it) for it in cut(np.zeros(10), 8)] == [5, 5]


def test_lists_of_samples_are_cut_and_constants_are_kept():
    boxes = [{"corners": np.zeros((it, 4))} for it in (1, 2, 7, 3, 1)]
    batch = {"x": X, "text": list("abcde"), "boxes": boxes, "pair": Pair(X, X[:, 0]), "task": "t"}
    _, last = cut(batch, 3)
    wanted = {"x": X[3:], "text": ["d", "e"], "boxes": boxes[3:], "pair": Pair(X[3:], X[3:, 0])}
    equal(last, wanted | {"task": "t"})


def test_two_fields_are_not_taken_for_two_samples():
    equal(cut([X[:2], X[:2, 0]], 1)[1], [X[1:2], X[1:2, 0]])


@pytest.mark.parametrize(
    ("batch", "why"),
    [
        ((X, X.T), "not clear"),
        (([np.zeros((3, 8, 8))] * 3, np.zeros(3)), "3 samples, or fields"),
        (SimpleNamespace(num_graphs=5, nodes=np.zeros(9)), "an array of 9 rows"),
        (SimpleNamespace(batch_size=5, x=X), "a size of its own"),
    ],
)
def test_what_might_be_cut_wrongly_is_refused(batch, why):
    with pytest.raises(ConfigError, match=why):
        cut(batch, 2)
