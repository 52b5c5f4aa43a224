"""Hooks inside Keras' fit, evaluate and predict, against Keras alone and arithmetic."""

import json

import keras
import numpy as np
import pytest

from hookcore import ConfigError, UnsupportedError
from hookcore.backends.keras import HookCallback
from hookcore.conformance import check_hook
from hookcore.conformance._fixtures import Crash, On, at_step, crash
from hookcore.hooks import (
    EarlyStopHook,
    EvalHook,
    LayerStatsHook,
    LrHook,
    MetricHook,
    ModelEmaHook,
    ProbeDataHook,
    ValLossHook,
)

KINDS = ("arrays", "dataset", "loader", "steps", "generator")


def fit(model, data, *hooks, epochs=1, others=(), **options):
    callback = HookCallback(hooks, **options)
    model.fit(**data, epochs=epochs, verbose=0, callbacks=[callback, *others])
    return callback


# Watching


@pytest.mark.parametrize("kind", KINDS)
def test_watching_changes_neither_weights_nor_history(jobs, kind, tmp_path):
    alone = jobs.network()
    expected = alone.fit(**jobs.data(kind), epochs=3, verbose=0).history
    model = jobs.network()
    watcher = On(before_update=lambda it: it.grad_norm(), after_val_iter=lambda it: it.outputs)
    hooks = watcher, EvalHook(5), ValLossHook([(jobs.X, jobs.Y)], every=2)
    fit(model, jobs.data(kind), *hooks, epochs=3, work_dir=tmp_path)
    assert jobs.bits(model) == jobs.bits(alone)
    assert {name: model.history.history[name] for name in expected} == expected


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 4}, {"run_eagerly": True}], ids=str
)
def test_without_hooks_the_weights_are_keras_own(jobs, options):
    is_a_scan = "steps_per_execution" in options and keras.backend.backend() == "jax"
    alone = jobs.network(**{} if is_a_scan else options)  # which may round differently
    alone.fit(**jobs.data("arrays"), epochs=2, verbose=0)
    model, steps = jobs.network(**options), On(after_train_iter=lambda it: it.step)
    fit(model, jobs.data("arrays"), steps, epochs=2)
    assert jobs.bits(model) == jobs.bits(alone)
    assert steps.seen == list(range(1, 13))


def test_other_callbacks_hear_what_they_would_alone(jobs):
    def events(*more):
        heard, listener = [], keras.callbacks.Callback()
        for name in vars(keras.callbacks.Callback):
            if name.startswith("on_"):
                setattr(listener, name, lambda *a, name=name, **k: heard.append((name, a, k)))
        model, options = jobs.network(), {"verbose": 0, "callbacks": [*more, listener]}
        model.fit(**jobs.data("arrays"), epochs=3, validation_freq=[1, 3], **options)
        return heard, model.evaluate(jobs.X, jobs.Y, **options), model.history.epoch

    assert events(HookCallback()) == events()


def test_each_step_has_its_own_loss_and_batch(jobs):
    x = np.array([[1], [2], [3]], "f4")
    seen = On(after_train_iter=lambda it: (float(it.outputs["loss"]), it.batch[0].item()))
    fit(jobs.line(), {"x": x, "y": x, "batch_size": 1, "shuffle": False}, seen)
    np.testing.assert_allclose(seen.seen, [(0, 1), (-0.2, 2), (-0.9, 3)], rtol=1e-6)


def test_keras_metrics_reach_hooks_and_files_and_hooks_reach_keras(jobs, tmp_path):
    def share(y_pred, y_true):
        return float(np.mean(y_pred.argmax(1) == y_true))

    model, metric = jobs.network(), MetricHook(share, ("y_pred", "y_true"), name="share")
    callback = fit(model, jobs.data("arrays"), metric, epochs=2, work_dir=tmp_path)
    history, metrics = model.history.history, callback.trainer.metrics
    for ours, theirs in {"train/accuracy": "accuracy", "val/loss": "val_loss"}.items():
        assert metrics.latest(ours) == history[theirs][-1]
    assert history["val_share"] == pytest.approx(history["val_accuracy"])
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    logged = [it["val/accuracy"] for it in rows if "val/accuracy" in it]
    assert logged == pytest.approx(history["val_accuracy"])


def test_evaluate_and_predict_return_keras_results(jobs, tmp_path):
    model, x, y = jobs.network(), jobs.X, jobs.Y
    seen = On(after_predict_iter=lambda it: it.to_numpy(it.outputs))
    callback = HookCallback([seen], eval_name="test")
    options = {"batch_size": 16, "verbose": 0}
    loss, accuracy = model.evaluate(x, y, **options)
    predicted = model.predict(x, **options)
    assert model.evaluate(x, y, callbacks=[callback], **options) == [loss, accuracy]
    assert callback.trainer.metrics.latest("test/loss") == loss
    np.testing.assert_array_equal(model.predict(x, callbacks=[callback], **options), predicted)
    np.testing.assert_array_equal(np.concatenate(seen.seen), predicted)
    assert model.evaluate(x, y, **options) == [loss, accuracy]


def test_a_prediction_that_is_stopped_has_its_batches(jobs):
    model = jobs.network()
    stop = keras.callbacks.LambdaCallback(
        on_predict_batch_end=lambda batch, logs: setattr(model, "stop_predicting", batch == 1)
    )
    found = model.predict(jobs.X, batch_size=8, verbose=0, callbacks=[HookCallback(), stop])
    np.testing.assert_array_equal(found, model.predict(jobs.X[:16], batch_size=8, verbose=0))


def test_probes_and_layer_statistics_are_written(jobs, tmp_path):
    offer = On(after_train_iter=lambda it: it.probe("inputs", it.batch[0]))
    hooks = offer, ProbeDataHook(every=3), LayerStatsHook(every=3)
    fit(jobs.network(), jobs.data("arrays"), *hooks, work_dir=tmp_path)
    assert "inputs" in (tmp_path / "train_probe" / "step-3" / "meta.json").read_text()
    assert "dense_1" in (tmp_path / "metrics.jsonl").read_text()


def test_no_weight_is_copied_or_read_when_no_hook_is_due(jobs, monkeypatch):
    """Each copy or read of the weights by name goes through `tensors`."""
    from hookcore.backends.keras._weights import KerasWeights

    def looks(steps):
        calls, tensors = [], KerasWeights.tensors
        with monkeypatch.context() as patch:
            patch.setattr(KerasWeights, "tensors", lambda it: calls.append(1) or tensors(it))
            fit(jobs.line(), jobs.ones(steps), EvalHook(10**9))
        return len(calls)

    assert 0 < looks(2) == looks(40)


# Steering


def test_gradients_are_shown_replaced_and_skipped(jobs):
    def steer(trainer):
        seen = trainer.gradients()["line.kernel"].item()
        if trainer.step == 1:
            trainer.map_gradients(lambda name, it: it * 5)
        elif trainer.step == 2:
            trainer.skip_update()
        return seen, jobs.w_of(trainer.model)

    model, hook = jobs.line(), On(before_update=steer)
    callback = fit(model, jobs.ones(4), hook)
    np.testing.assert_allclose(hook.seen, [(1, 0), (1, -0.1), (1, -0.6), (1, -0.6)], rtol=1e-6)
    assert jobs.w_of(model) == pytest.approx(-0.7)
    assert callback.trainer.updates == int(model.optimizer.iterations) == 3


def test_a_loss_scale_is_taken_out_and_its_overflows_are_counted(jobs):
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 2.0**127)
    model, x = jobs.line(scaler), np.full((3, 1), 2, "f4")
    hook = On(before_update=lambda it: it.gradients()["line.kernel"].item())
    callback = fit(model, {"x": x, "y": x, "batch_size": 1}, hook)
    assert hook.seen == [np.inf, 2, 2]
    assert (callback.trainer.updates, jobs.w_of(model)) == (2, pytest.approx(-0.4))


@pytest.mark.parametrize("owner", ["nobody", "schedule", "callback"])
def test_a_factor_multiplies_the_rate(jobs, owner):
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5, staircase=True)
    model = jobs.line(keras.optimizers.SGD(rate if owner == "schedule" else 0.1))
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, it: it / 2 if epoch else it)
    factors, rates = [1.0, 0.5, 0.25, 2.0], On(after_train_iter=lambda it: it.lr)
    setter = On(before_train_iter=lambda it: it.set_lr_factor(setter, factors[it.step]))
    fit(model, jobs.ones(2), setter, rates, epochs=2, others=[halving] * (owner == "callback"))
    expected = np.multiply(factors, [0.1] * 4 if owner == "nobody" else [0.1, 0.1, 0.05, 0.05])
    np.testing.assert_allclose(rates.seen, expected, rtol=1e-6)
    assert jobs.w_of(model) == pytest.approx(-expected.sum())


def test_a_factor_reaches_each_part_of_a_multi_optimizer(jobs):
    parts = keras.optimizers.OptimizerMap(
        keras.optimizers.SGD(1.0), {".*kernel": keras.optimizers.SGD(0.1)}
    )
    model = jobs.line(keras.optimizers.MultiOptimizer(parts))
    fit(model, jobs.ones(2), LrHook(factor=lambda progress: 0.5))
    assert jobs.w_of(model) == pytest.approx(-0.1)


def test_with_accumulation_the_average_moves_only_with_updates(jobs):
    model = jobs.line(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    assert fit(model, jobs.ones(4), ModelEmaHook(0.5)).trainer.updates == 2
    assert jobs.w_of(model) == pytest.approx(0.5 * -0.05 + 0.5 * -0.2)


def test_what_is_saved_and_left_is_the_average_that_was_scored(jobs, tmp_path):
    model, path = jobs.line(), tmp_path / "epoch.weights.h5"
    data = jobs.ones(2) | {"validation_data": (jobs.ones(1)["x"],) * 2}
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    callback = fit(model, data, ModelEmaHook(0.5), others=[saver])
    (loaded := jobs.line()).load_weights(path)
    scored = [*model.history.history["val_loss"], jobs.w_of(model), jobs.w_of(loaded)]
    assert scored == pytest.approx([-0.125] * 3)
    trained = On(after_train_iter=lambda it: jobs.w_of(it.model))
    callback = fit(model := jobs.line(), data, ModelEmaHook(0.5), trained)
    model.fit(**data, initial_epoch=1, epochs=2, verbose=0, callbacks=[callback])
    assert trained.seen == pytest.approx([-0.1, -0.2, -0.3, -0.4])
    assert jobs.w_of(model) == pytest.approx(-0.30625)


def test_weights_that_are_loaded_after_fit_are_the_ones_evaluated(jobs):
    callback = fit(model := jobs.line(), jobs.ones(2), ModelEmaHook(0.5))
    model.set_weights([np.full((1, 1), 7, "f4")])
    assert model.evaluate(**jobs.ones(1), verbose=0, callbacks=[callback]) == 7


def test_a_model_keeps_its_average_when_the_callback_moves_on(jobs):
    callback = fit(first := jobs.line(), jobs.ones(2), ModelEmaHook(0.5))
    (second := jobs.line()).fit(**jobs.ones(1), verbose=0, callbacks=[callback])
    assert [jobs.w_of(first), jobs.w_of(second)] == pytest.approx([-0.125, -0.05])


def test_keras_early_stopping_restores_the_average_that_it_saw(jobs):
    data = jobs.ones(2) | {"validation_data": (jobs.ones(1)["x"],) * 2}
    stopper = keras.callbacks.EarlyStopping(mode="max", patience=1, restore_best_weights=True)
    callback = fit(model := jobs.line(), data, ModelEmaHook(0.5), epochs=9, others=[stopper])
    assert (callback.trainer.step, jobs.w_of(model)) == (4, pytest.approx(-0.125))


def test_a_hook_stops_early(jobs):
    data = jobs.ones(2) | {"validation_data": (jobs.ones(1)["x"],) * 2}
    fit(model := jobs.line(), data, EarlyStopHook("val/loss", "max", patience=2), epochs=9)
    assert model.history.history["val_loss"] == pytest.approx([-0.2, -0.4, -0.6])


def test_a_stop_in_mid_epoch_ends_as_in_keras(jobs):
    def history(*more):
        model = jobs.network()
        stop = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 2)
        )
        model.fit(**jobs.data("arrays"), epochs=2, verbose=0, callbacks=[stop, *more])
        return model.history.history, jobs.bits(model)

    assert history(HookCallback()) == history()


def test_calls_without_a_work_dir_count_epochs_as_keras_does(jobs):
    def run(*callbacks):
        model, options = jobs.network(), {"verbose": 0, "callbacks": callbacks}
        epochs = [
            model.fit(**jobs.data("arrays"), initial_epoch=first, epochs=last, **options).epoch
            for first, last in [(0, 2), (0, 1), (1, 2), (5, 7)]
        ]
        return epochs, jobs.bits(model)

    seen = On(before_train_epoch=lambda it: it.epoch)
    assert run(HookCallback([seen])) == run()
    assert seen.seen == [0, 1, 0, 1, 5, 6]


def test_check_hook_finds_state_that_is_not_saved():
    class Counter(On):
        def after_init(self, trainer):
            self.count = 0

        def after_train_iter(self, trainer):
            self.count += 1

    with pytest.raises(AssertionError, match=r"Not restored: self\.count"):
        check_hook(Counter, backend="keras")
    check_hook(lambda: ModelEmaHook(0.5), backend="keras")


# Errors and refusals


@pytest.mark.parametrize("stage", ["before_update", "after_train_iter", "after_val_iter"])
def test_after_an_error_hooks_hear_of_it_and_the_model_is_as_new(jobs, stage):
    model, heard = jobs.line(), On(on_error=lambda it, error: type(error))
    data = jobs.ones(1) | {"validation_data": (jobs.ones(1)["x"],) * 2}
    with pytest.raises(Crash):
        fit(model, data, heard, On(**{stage: crash}))
    before = jobs.w_of(model)
    assert heard.seen == [Crash]
    assert model.fit(**data, verbose=0).history["val_loss"] == [pytest.approx(before - 0.1)]
    assert not {"save", "compute_metrics", "reset_metrics"} & vars(model).keys()


def test_what_cannot_work_is_refused_before_any_update(jobs, tmp_path):
    def refused(kind, match, *hooks, model=None, **options):
        model = model or jobs.line()
        with pytest.raises(kind, match=match):
            fit(model, jobs.ones(2), *hooks, **options)
        assert jobs.w_of(model) == 0

    watcher = On(before_update=lambda it: None)
    summing = jobs.line(keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    refused(UnsupportedError, "gradient_accumulation_steps", watcher, model=summing)
    refused(ConfigError, "BackupAndRestore", others=[keras.callbacks.BackupAndRestore(tmp_path)])
    refused(ConfigError, "one HookCallback", others=[HookCallback()])
    (two := jobs.line()).second = keras.optimizers.SGD()
    refused(UnsupportedError, "several optimizers", watcher, model=two)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1)
    refused(UnsupportedError, "base learning rate", LrHook(base_lr=0.5), others=[scheduler])


def test_a_hook_cannot_take_batches_from_the_generator(jobs):
    reader = On(before_train_epoch=lambda it: next(iter(it.train_data)))
    with pytest.raises(UnsupportedError, match="data of its own"):
        fit(jobs.network(), jobs.data("generator"), reader)


def test_a_distribution_is_refused(jobs, monkeypatch):
    model = jobs.line()
    monkeypatch.setattr(keras.distribution, "distribution", object)
    with pytest.raises(UnsupportedError, match="one device"):
        fit(model, jobs.ones(1))


def test_a_weight_that_keras_has_frozen_cannot_be_thawed(jobs):
    model = jobs.network()
    model.layers[0].trainable = False
    model.compile("sgd", model.loss)
    with pytest.raises(UnsupportedError, match=r"dense\.\w+, which was not trainable"):
        fit(model, jobs.data("arrays"), at_step(1, lambda it: it.set_trainable("dense", True)))


def test_tensorflow_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "tensorflow")
    with pytest.raises(UnsupportedError, match=r"tensorflow backend.*KERAS_BACKEND=jax"):
        HookCallback()
