"""The comparison that all scenarios rest on."""

import numpy as np
import pytest

from hookcore.conformance._expect import equal


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (np.ones(2, "f4"), np.ones(2, "f8")),
        (np.ones(2, "i4"), np.ones(2, "u4")),
        (np.ones(2, bool), np.ones(2, "u1")),
        (np.ones(0, "f2"), np.ones(0, "f4")),
        (np.float32(1), np.float64(1)),
        (np.float32(1), np.ones((), "f2")),
        (np.float32(1), 1.0),
        (np.ones(2, "f4"), [1, 1]),
    ],
)
def test_the_same_values_in_another_dtype_differ(one, other):
    for found, wanted in ((one, other), (other, one)):
        equal(found, found)
        with pytest.raises(AssertionError, match=r"state\['w'\]\[0\] has the dtype"):
            equal({"w": [found]}, {"w": [wanted]}, "state")


@pytest.mark.parametrize("make", [float, np.float32, lambda it: np.full(2, it, "f4")])
def test_nan_equals_only_nan(make):
    equal(make("nan"), make("nan"))
    with pytest.raises(AssertionError, match="nan"):
        equal(make("nan"), make(1))


def test_shapes_are_not_broadcast():
    with pytest.raises(AssertionError, match="it is array"):
        equal(np.ones(2), np.float64(1))
