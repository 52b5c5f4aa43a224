"""Retention, the manifest and the state codec, over generated inputs."""

import collections
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hookcore import CheckpointError
from hookcore._checkpoint.codec import Encoder, decode, read_plain, write_plain
from hookcore._checkpoint.manifest import Damaged, parse_manifest, seal
from hookcore._checkpoint.retention import Retention


def surplus(held, keep, keep_best):
    return Retention("unnamed", keep, keep_best, is_given=True, rolls_back=False).surplus(held)


@given(
    values=st.lists(st.none() | st.integers(0, 5).map(float), min_size=1, max_size=12),
    keep=st.integers(1, 4),
    keep_best=st.integers(0, 3),
    mode=st.sampled_from(["min", "max"]),
)
def test_pruning_after_each_save_keeps_the_newest_and_the_best_of_all(
    values, keep, keep_best, mode
):
    held = {}
    for step, value in enumerate(values):
        score = None if value is None else {"metric": "m", "mode": mode, "value": value}
        held[step] = {"score": score}
        for old in surplus(held, keep, keep_best):
            del held[old]
    scored = [step for step, value in enumerate(values) if value is not None]
    best = sorted(scored, key=lambda step: (values[step] * (1 if mode == "min" else -1), step))
    assert held.keys() == {*range(len(values))[-keep:], *best[:keep_best]}


def test_the_best_by_an_earlier_metric_stays_and_does_not_compete():
    scores = [("loss", "min", 0.2), ("loss", "min", 0.1), ("acc", "max", 0.05), ("acc", "max", 0.0)]
    held = {
        step: {"score": {"metric": metric, "mode": mode, "value": value}}
        for step, (metric, mode, value) in enumerate(scores)
    }
    assert (surplus(held, 1, 1), surplus(held, None, 1)) == ([0], [])


def test_every_flipped_bit_of_a_manifest_counts_as_damage(tmp_path):
    (tmp_path / "state.json").write_text("{}")
    score = {"metric": "m", "mode": "min", "value": 1e-07, "step": 1}
    seal(tmp_path, {"backend": "b", "step": 1, "epoch": 0, "world_size": 1, "score": score})
    good = (tmp_path / "manifest.json").read_bytes()
    assert parse_manifest(good, "it")["score"] == score
    for at in range(len(good) * 8):
        bad = bytearray(good)
        bad[at // 8] ^= 1 << at % 8
        with pytest.raises(Damaged):
            parse_manifest(bytes(bad), "it")


keys = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.text(max_size=4),
    st.just("$"),
    st.binary(max_size=4),
)
dtypes = st.sampled_from(["?", "i1", "u8", "f2", ">f4", "f8", "c8", "U2"])
leaves = st.one_of(
    keys,
    st.floats(),
    st.just(Path("a/b")),
    arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=2)),
    st.sampled_from([np.float32(0.1), np.float64(0.1), np.int64(3), np.bool_(True)]),
    st.just(np.array([[1.5, -2], [0, 1]], ml_dtypes.bfloat16).T),
)


def containers(items):
    lists = st.lists(items, max_size=3)
    dicts = st.dictionaries(keys | st.tuples(keys, keys), items, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(lambda it: collections.deque(it, 5)),
        dicts,
        dicts.map(collections.OrderedDict),
        dicts.map(lambda it: collections.defaultdict(list, it)),
        st.sets(keys, max_size=3),
        st.frozensets(keys, max_size=3),
    )


def described(value):
    """Equal only if types, order and every bit are."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", 0), described(list(value.items()))
    if isinstance(value, list | tuple | collections.deque):
        return type(value), getattr(value, "maxlen", 0), list(map(described, value))
    return type(value), repr(value) if isinstance(value, float) else value


@settings(max_examples=60)
@given(st.recursive(leaves, containers, max_leaves=8))
def test_state_comes_back_exactly(tmp_path_factory, state):
    folder, encoder = tmp_path_factory.mktemp("state"), Encoder()
    write_plain(folder, "state", encoder.encode(state, "it"), encoder.arrays)
    assert described(decode(*read_plain(folder, "state"), None)) == described(state)


def test_floats_whose_sum_is_not_finite_are_stored_as_strict_json():
    for values in ([1e308, 1e308], [math.inf, -math.inf], [0.0, math.nan]):
        text = json.dumps(Encoder().encode(values, "it"), allow_nan=False)
        assert described(decode(json.loads(text), {}, None)) == described(values)


def cyclic():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (len, "a builtin_function"),
        (np.array([None]), "ndarray"),
        (collections.defaultdict(lambda: 1), "default is not a built-in type"),
        (cyclic(), "contains itself"),
    ],
)
def test_what_cannot_be_stored_is_named(value, message):
    with pytest.raises(CheckpointError, match=rf"hook X: state\['key'\].*{message}"):
        Encoder().encode({"key": value}, "hook X")
