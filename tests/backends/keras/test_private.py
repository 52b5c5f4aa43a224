"""Each private name of Keras' that the bridge uses means what the bridge takes it for."""

import keras
import numpy as np
import pytest

from hookcore import UnsupportedError
from hookcore.backends.keras import HookCallback, _private


def during_fit(model, look, **data):
    """What `look(call)` returns as training begins."""
    found = []
    begin = lambda logs: found.append(look(_private.call_in_progress(model, "fit")))  # noqa: E731
    model.fit(**data, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=begin)])
    return found[0]


def test_the_call_and_its_data_are_found(jobs):
    def look(call):
        adapter = call.iterator.data_adapter
        order = lambda: [it[0].item() for it in _private.batches_of(call.iterator)]  # noqa: E731
        first = order()
        _private.set_order(adapter, _private.order_of(adapter) + 1)
        return call, _private.arrays_of(adapter), _private.is_shuffled(adapter), first, order()

    x = np.arange(10, dtype="f4")[:, None]
    data = {"x": x, "y": x, "batch_size": 1, "validation_split": 0.2, "validation_freq": 3}
    call, arrays, is_shuffled, first, second = during_fit(jobs.line(), look, **data)
    assert call.arguments["validation_data"][0].tolist() == [[8], [9]]
    assert (call.arguments["validation_freq"], is_shuffled) == (3, True)
    assert isinstance(call.callbacks, keras.callbacks.CallbackList)
    assert np.array_equal(arrays[0], x[:8])
    assert first != second and sorted(first) == sorted(second) == list(range(8))
    assert _private.call_in_progress(jobs.line(), "fit") is None


@pytest.mark.parametrize("kind", ["arrays", "dataset", "loader", "generator"])
def test_each_kind_of_data_is_told_apart(jobs, kind):
    data = jobs.data(kind)
    adapter = during_fit(jobs.network(), lambda it: it.iterator.data_adapter, **data)
    assert _private.dataset_of(adapter) is (data["x"] if kind in ("dataset", "loader") else None)
    assert _private.is_generator(adapter) == (kind == "generator")


def test_fit_can_be_left_without_epochs(jobs):
    model = jobs.line()
    with _private.without_epochs(model, 3):
        model.fit(**jobs.ones(1), epochs=3, verbose=0)
    assert jobs.w_of(model) == 0
    assert [_private.is_validated(model, it, 2) for it in range(4)] == [False, True, False, True]


def test_the_variables_are_all_found(jobs):
    model = jobs.network()
    model.layers[1].trainable = False
    found = [_private.own_variables(it) for it in _private.sublayers(model) if it in model.layers]
    assert [list(map(len, it)) for it in found] == [[2, 0, 0], [2, 2, 0], [0, 0, 1], [2, 0, 0]]
    assert _private.values_of(model.weights)[0] is model.weights[0].value


def test_an_update_takes_its_rate_from_one_method():
    weight, optimizer = keras.Variable(0.0), keras.optimizers.SGD(0.1)
    setattr(optimizer, _private.RATE_METHOD, lambda: 3.0)
    optimizer.apply([keras.ops.ones(())], [weight])
    assert (weight.numpy(), _private.steps_of(optimizer).numpy()) == (-3, 1)
    assert _private.trained_by(optimizer)[0] is weight
    assert _private.rate_of(optimizer).numpy() == np.float32(0.1)


def test_draws_without_a_seed_follow_the_global_seeds():
    _private.forget_global_seeds()
    before = _private.global_seeds(create=True).numpy()
    first = keras.ops.convert_to_numpy(keras.random.normal(()))
    _private.global_seeds().assign(before)
    assert keras.ops.convert_to_numpy(keras.random.normal(())) == first


def test_model_checkpoint_counts_in_these(jobs, tmp_path):
    saver = keras.callbacks.ModelCheckpoint(tmp_path / "a.keras", save_freq=9)
    jobs.line().fit(**jobs.ones(2), epochs=2, verbose=0, callbacks=[saver])
    assert [getattr(saver, it) for it in _private.CHECKPOINT_PROGRESS] == [4, 1, 1]


def test_a_missing_name_is_refused_with_the_tested_version(jobs):
    model = jobs.line()
    del vars(model)["_initial_epoch"]
    with pytest.raises(UnsupportedError, match=r"_initial_epoch.*tested with 3\.16"):
        model.fit(**jobs.ones(1), verbose=0, callbacks=[HookCallback()])
