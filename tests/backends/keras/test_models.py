"""Models that depart from the usual: their own steps, several outputs, other precisions."""

import keras
import numpy as np
import pytest

from hookcore import UnsupportedError
from hookcore.backends.keras import HookCallback
from hookcore.conformance._fixtures import Crash, On, at_step, crash
from hookcore.hooks import CheckpointHook, EvalHook, FreezeHook, ModelEmaHook

on_torch = pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs Keras on PyTorch")


def check_resumes_as_keras_alone(build, data, folder, *hooks):
    def run(*callbacks):
        keras.utils.set_random_seed(0)
        (model := build()).fit(**data, epochs=2, verbose=0, callbacks=callbacks)
        predicted = model.predict(data["x"], verbose=0)
        return [it.tobytes() for it in keras.tree.flatten(predicted)], model.history.history

    with pytest.raises(Crash):
        run(HookCallback([CheckpointHook(1), at_step(9, crash), *hooks], work_dir=folder))
    assert run(HookCallback([CheckpointHook(1), *hooks], work_dir=folder)) == run()


def test_several_inputs_and_outputs_with_a_shared_layer(jobs, tmp_path):
    def build():
        a, b = (keras.Input((4,), name=it) for it in "ab")
        shared = keras.layers.Dense(3)
        noisy = keras.layers.GaussianNoise(0.1)(shared(a) + shared(b))
        heads = {"size": keras.layers.Dense(1)(noisy), "kind": keras.layers.Softmax()(noisy)}
        model = keras.Model({"a": a, "b": b}, heads)
        losses = {"size": "mse", "kind": "sparse_categorical_crossentropy"}
        model.compile("adam", losses, metrics={"kind": "accuracy"})
        return model

    x, y = {"a": jobs.X, "b": -2 * jobs.X}, {"size": jobs.X[:, :1], "kind": jobs.Y}
    seen = On(after_train_iter=lambda it: tuple(it.outputs["kind"].shape))
    data = {"x": x, "y": y, "batch_size": 8, "validation_split": 0.1}
    check_resumes_as_keras_alone(build, data, tmp_path, seen)
    assert seen.seen[0] == (8, 3)


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
def test_half_precision(jobs, policy, tmp_path):
    def build():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, dtype=policy)])
        model.dtype_policy = policy
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        return model

    hooks = On(before_update=lambda it: it.gradients()), ModelEmaHook(0.5, evaluate=False)
    data = {"x": jobs.X, "y": jobs.X[:, :1], "batch_size": 8}
    check_resumes_as_keras_alone(build, data, tmp_path, *hooks)


def test_class_weights_a_schedule_and_keras_own_average(jobs, tmp_path):
    def build():
        rate = keras.optimizers.schedules.CosineDecay(0.1, 12)
        return jobs.network(keras.optimizers.AdamW(rate, use_ema=True, global_clipnorm=0.1))

    data = jobs.data("arrays") | {"class_weight": {0: 1.0, 1: 3.0}}
    check_resumes_as_keras_alone(build, data, tmp_path)


def test_weights_that_keras_has_swapped_for_its_average(jobs, tmp_path):
    def run(*more):
        model = jobs.network(keras.optimizers.SGD(0.1, use_ema=True))
        callbacks = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True), *more]
        model.fit(**jobs.data("arrays"), epochs=2, verbose=0, callbacks=callbacks)
        return jobs.bits(model)

    with pytest.raises(Crash):
        run(HookCallback([at_step(8, crash)], work_dir=tmp_path))
    assert run(HookCallback(work_dir=tmp_path)) == run()


def test_a_frozen_layer_stands_still(jobs):
    model = jobs.network(keras.optimizers.AdamW(0.1, weight_decay=0.1))
    seen = On(before_train_iter=lambda it: it.get_weights("dense")["dense.kernel"].tobytes())
    callback = HookCallback([FreezeHook("dense", until=3), seen])
    model.fit(**jobs.data("arrays"), verbose=0, callbacks=[callback])
    assert [seen.seen.index(it) for it in seen.seen] == [0, 0, 0, 0, 4, 5]


def test_a_step_that_passes_over_the_optimizer_cannot_show_gradients(jobs):
    class Idle(keras.Sequential):
        def train_step(self, *state_and_batch):
            return ({}, state_and_batch[0]) if state_and_batch[1:] else {}

    model = Idle([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(UnsupportedError, match=r"one call of self\.optimizer"):
        model.fit(**jobs.ones(1), verbose=0, callbacks=[HookCallback([On(before_update=id)])])


@on_torch
def test_a_native_module_with_running_statistics_and_dropout(jobs, tmp_path):
    from torch import nn

    def build():
        native = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 1))
        model = keras.Sequential([keras.layers.TorchModuleWrapper(native)])
        model(jobs.X[:2], training=False)
        model.compile("adam", "mse")
        return model

    data = {"x": jobs.X, "y": jobs.X[:, :1], "batch_size": 8, "validation_split": 0.1}
    check_resumes_as_keras_alone(build, data, tmp_path)


@on_torch
def test_a_step_with_optimizers_of_its_own(jobs, tmp_path):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = keras.layers.Dense(3), keras.layers.Dense(1)
            self.of_first, self.of_second = keras.optimizers.Adam(), keras.optimizers.Adam()

        def call(self, x):
            return self.second(self.first(x))

        def train_step(self, batch):
            for layer, optimizer in (self.first, self.of_first), (self.second, self.of_second):
                self.zero_grad()
                (loss := ((self(batch[0]) - batch[1]) ** 2).mean()).backward()
                optimizer.apply([it.value.grad for it in layer.weights], layer.weights)
            return {"error": loss.detach()}

    def build():
        (model := Pair())(jobs.X[:1])
        model.compile()
        return model

    check_resumes_as_keras_alone(
        build, {"x": jobs.X, "y": jobs.X[:, :1], "batch_size": 8}, tmp_path
    )


@pytest.mark.parametrize("bad", [4, 5])
def test_terminate_on_nan_ends_fit_as_in_keras_alone(jobs, bad, tmp_path):
    def run(*more):
        rows = (np.full((1, 1), np.nan if at == bad else 1, "f4") for at in range(99))
        stock = [
            keras.callbacks.TerminateOnNaN(),
            keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        ]
        history = (model := jobs.line()).fit(
            ((it, it) for it in rows),
            steps_per_epoch=3,
            shuffle=False,
            validation_data=(jobs.ones(1)["x"],) * 2,
            epochs=4,
            verbose=0,
            callbacks=[*stock, *more],
        )
        return jobs.w_of(model), history.epoch, repr(history.history)

    errors = On(on_error=lambda it, error: type(error).__name__)
    assert run(HookCallback([errors], work_dir=tmp_path)) == run()
    assert errors.seen == ["NonFiniteError"]


def recurrent():
    keras.utils.set_random_seed(0)
    layers = [keras.Input(batch_shape=(2, 3, 1)), keras.layers.LSTM(1, stateful=True)]
    (model := keras.Sequential(layers)).compile("sgd", "mse")
    x = np.linspace(-1, 1, 24, dtype="f4").reshape(8, 3, 1)
    data = {"x": x, "y": x[:, 0], "validation_data": (x[:2], x[:2, 0])}
    return model, data | {"batch_size": 2, "epochs": 2, "shuffle": False, "verbose": 0}


def test_a_hooks_evaluation_leaves_the_state_of_an_rnn(jobs):
    def run(*callbacks):
        model, data = recurrent()
        model.fit(**data, callbacks=callbacks)
        return jobs.bits(model)

    assert run(HookCallback([EvalHook(3)])) == run()


def test_a_stateful_rnn_resumes_with_its_state(jobs, tmp_path):
    def run(*callbacks):
        model, data = recurrent()
        model.fit(**data, callbacks=callbacks)
        return jobs.bits(model)

    with pytest.raises(Crash):
        run(HookCallback([CheckpointHook(1), at_step(6, crash)], work_dir=tmp_path))
    assert run(HookCallback([CheckpointHook(1)], work_dir=tmp_path)) == run()
