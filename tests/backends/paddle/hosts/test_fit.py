"""HookCallback in paddle.Model, as a Paddle user writes it."""

import runpy
import signal
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import callbacks

from hookcore import ConfigError, Preempted, UnsupportedError
from hookcore.backends.paddle import HookCallback
from hookcore.conformance._fixtures import Crash, On, at_step, crash, crash_after, logged_rows
from hookcore.conformance._replay import Diary, KeepEveryBoundary
from hookcore.hooks import (
    BackwardHook,
    CheckpointHook,
    EarlyStopHook,
    EvalHook,
    LogHook,
    LrHook,
    ModelEmaHook,
)


class Points(paddle.io.Dataset):
    def __init__(self, count, seed=0):
        self.x = np.random.default_rng(seed).normal(size=(count, 3)).astype("f4")
        self.y = (self.x[:, :1] > 0).astype("int64")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Positives(paddle.metric.Recall):
    """A metric that has no value for a single batch."""

    def compute(self, logits, labels):
        return paddle.nn.functional.softmax(logits)[:, 1:], labels


def build(rate=0.1, dropout=0.0, seed=0):
    paddle.seed(seed)
    network = paddle.nn.Sequential(
        paddle.nn.Linear(3, 4), paddle.nn.Dropout(dropout), paddle.nn.Linear(4, 2)
    )
    model = paddle.Model(network)
    model.prepare(
        paddle.optimizer.Momentum(rate, parameters=network.parameters()),
        paddle.nn.CrossEntropyLoss(),
        [paddle.metric.Accuracy(), Positives()],
    )
    return model


def fit(model, *listed, count=10, val=True, **options):
    options = {"batch_size": 2, "epochs": 2, "verbose": 0, **options}
    model.fit(Points(count), Points(7, 1) if val else None, callbacks=list(listed), **options)


def weights(model):
    return {name: it.numpy().tolist() for name, it in model.network.state_dict().items()}


def scores(model, data):
    """Loss, accuracy and recall over all of `data` at once."""
    model.network.eval()
    logits = model.network(paddle.to_tensor(data.x))
    loss = paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(data.y)).item()
    guesses, truth = logits.numpy().argmax(1), data.y[:, 0]
    return [loss, (guesses == truth).mean(), guesses[truth == 1].mean()]


class Events(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []
        for event in vars(callbacks.Callback):
            if event.startswith("on_"):
                setattr(self, event, lambda *it, event=event: self.seen.append((event, *it[:-1])))


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"eval_freq": 2}])
def test_training_and_other_callbacks_are_as_without_it(options):
    def run(*more):
        model, events = build(dropout=0.5), Events()
        fit(model, events, *more, epochs=4, **options)
        return weights(model), events.seen

    (plain_weights, plain_events), (found_weights, found_events) = run(), run(HookCallback())
    assert found_weights == plain_weights
    if "eval_freq" in options:  # epochs 0 and 2, and then the run's last evaluation
        last = found_events.index(("on_epoch_end", 3)) + 1
        assert found_events[last] == ("on_eval_begin",)
        del found_events[last:-1]
    assert found_events == plain_events


def test_an_iteration_is_an_update():
    counters = On(after_train_iter=lambda it: (it.epoch, it.inner_iter, it.step, len(it.batches)))
    callback = HookCallback([counters])
    fit(build(), callback, accumulate_grad_batches=2)
    assert counters.seen == [
        (epoch, inner, 3 * epoch + inner + 1, size)
        for epoch in range(2)
        for inner, size in enumerate([2, 2, 1])
    ]
    assert (callback.trainer.iters_per_epoch, callback.trainer.total_iters) == (3, 6)


def test_metrics_cover_all_samples_also_around_an_evaluation_in_mid_epoch():
    model, callback = build(rate=0.0), HookCallback([EvalHook(2)])
    fit(model, callback, count=11, batch_size=3, epochs=1, accumulate_grad_batches=1)
    history = callback.trainer.history
    assert history.steps["val/loss"] == [2, 4]
    for mode, data in (("train", Points(11)), ("val", Points(7, 1))):
        found = [history[f"{mode}/{name}"][-1] for name in ("loss", "acc", "recall")]
        assert found == pytest.approx(scores(model, data), abs=1e-6)


def test_evaluate_and_predict():
    model, data = build(), Points(7, 1)
    seen = On(
        after_val_epoch=lambda it: it.metrics.latest("test/loss"), teardown=lambda it: it.task
    )
    outputs = On(after_predict_iter=lambda it: it.outputs)
    callback = HookCallback([seen, outputs], eval_name="test")
    result = model.evaluate(data, batch_size=3, verbose=0, callbacks=[callback])
    wanted = scores(model, data)
    assert [*result["loss"], result["acc"], result["recall"]] == pytest.approx(wanted, abs=1e-6)
    [logits] = model.predict(data, 3, stack_outputs=True, verbose=0, callbacks=[callback])
    np.testing.assert_array_equal(np.vstack(outputs.seen), logits)
    assert seen.seen == [result["loss"][0], "evaluate", "predict"]
    short = model.evaluate(data, batch_size=3, verbose=0, callbacks=[callback], num_iters=1)
    assert short["loss"] == pytest.approx(scores(model, Points(3, 1))[:1])
    assert model.stop_training is False


def test_a_hook_can_evaluate_other_data():
    model = build()
    other = paddle.io.DataLoader(Points(5, 2), batch_size=2)
    hook = On(after_train_epoch=lambda it: it.evaluate(other, name="other")["other/loss"])
    fit(model, HookCallback([hook]), epochs=1)
    assert hook.seen == pytest.approx(scores(model, Points(5, 2))[:1])


def test_a_hook_that_evaluates_val_data_gets_paddles_metrics():
    model, hook = build(), On(after_train_epoch=lambda it: it.evaluate(it.val_data))
    fit(model, HookCallback([hook]), epochs=1)
    [means] = hook.seen
    found = [means[f"val/{name}"] for name in ("loss", "acc", "recall")]
    assert found == pytest.approx(scores(model, Points(7, 1)), abs=1e-6)


def test_a_stop_in_mid_epoch_leaves_the_model_reusable():
    model, callback = build(), HookCallback([at_step(2, lambda it: it.request_stop("enough"))])
    fit(model, callback, epochs=3)
    assert (callback.trainer.step, callback.trainer.stop_reason) == (2, "enough")
    events = Events()
    fit(model, events, epochs=3)
    assert sum(it[0] == "on_train_batch_end" for it in events.seen) == 15


def test_num_iters_counts_training_batches_only():
    callback = HookCallback()
    fit(build(), callback, num_iters=7)
    assert (callback.trainer.step, callback.trainer.history.steps["val/loss"]) == (7, [5, 7])
    fit(build(), callback, num_iters=7, accumulate_grad_batches=2)
    assert callback.trainer.step == 3 + 1


@pytest.mark.parametrize(
    ("stepper", "hooks", "steps"),
    [
        ([], [], [0, 1, 2, 3, 4, 5]),
        ([callbacks.LRScheduler(by_step=False, by_epoch=True)], [], [0, 0, 0, 1, 1, 1]),
        ([], [LrHook(by="epoch")], [0, 0, 0, 1, 1, 1]),
        ([callbacks.LRScheduler(by_step=False)], [], [0] * 6),
        ([type("Own", (callbacks.LRScheduler,), {})()], [], [0, 2, 4, 5, 7, 9]),
    ],
)
def test_the_scheduler_has_one_stepper(stepper, hooks, steps):
    rates = On(before_train_iter=lambda it: it.lr)
    model = build(paddle.optimizer.lr.ExponentialDecay(0.5, 0.5))
    fit(model, *stepper, HookCallback([rates, *hooks]), accumulate_grad_batches=2)
    assert rates.seen == [0.5 * 0.5**it for it in steps]


def test_resume_from_every_boundary(tmp_path):
    def run(work_dir, *more, seed):
        model = build(paddle.optimizer.lr.ExponentialDecay(0.5, 0.9), dropout=0.3, seed=seed)
        diary, stopper = Diary(lambda it: it.lr), callbacks.EarlyStopping(patience=9)
        hooks = [diary, ModelEmaHook(0.5), LogHook(1), CheckpointHook(None, background=False)]
        callback = HookCallback([*hooks, *more], work_dir=work_dir, seed=0)
        fit(model, stopper, callback, accumulate_grad_batches=2)
        patience = stopper.best_value, stopper.wait_epoch, stopper.stopped_epoch
        history = dict(callback.trainer.history)
        return weights(model), diary.entries, history, logged_rows(work_dir), patience

    boundaries = KeepEveryBoundary(tmp_path / "boundaries")
    unbroken = run(tmp_path / "unbroken", boundaries, seed=0)
    assert len(boundaries.copies) == 8
    for copy in boundaries.copies:
        assert run(copy, seed=1) == unbroken, copy.name


def test_other_callbacks_get_the_resumed_epoch_and_batch(tmp_path):
    with pytest.raises(Crash):
        fit(build(), HookCallback([CheckpointHook(8), crash_after(8)], work_dir=tmp_path))
    events = Events()
    fit(build(), events, HookCallback(work_dir=tmp_path), val=False)
    batches = [(f"on_train_batch_{edge}", step) for step in (3, 4) for edge in ("begin", "end")]
    assert events.seen[1:-1] == [("on_epoch_begin", 1), *batches, ("on_epoch_end", 1)]
    events = Events()
    fit(build(), events, HookCallback(work_dir=tmp_path), val=False)
    assert events.seen == [("on_train_begin",), ("on_train_end",)]


def test_either_side_can_stop_early():
    callback = HookCallback()
    fit(build(0.0), callbacks.EarlyStopping(patience=1, verbose=0), callback, epochs=9)
    assert callback.trainer.finished_epochs == 2
    assert "stop_training" in callback.trainer.stop_reason
    callback = HookCallback([EarlyStopHook("val/acc", "max", patience=2)])
    fit(build(0.0), callback, epochs=9)
    assert callback.trainer.finished_epochs == 3


@pytest.mark.parametrize(
    ("name", "value", "step"), [("stop_training", True, 1), ("num_iters", 3, 2)]
)
def test_a_callback_can_stop_in_mid_epoch(name, value, step):
    class Stops(callbacks.Callback):
        def on_train_batch_end(self, step, logs=None):
            if step == 0:
                setattr(self.model, name, value)

    callback = HookCallback()
    fit(build(), Stops(), callback, accumulate_grad_batches=2)
    assert (callback.trainer.step, callback.trainer.finished_epochs) == (step, 0)


def test_a_run_that_paddles_callback_stopped_stays_stopped(tmp_path):
    def epochs(*patience):
        callback = HookCallback(work_dir=tmp_path)
        stoppers = [callbacks.EarlyStopping(patience=it, verbose=0) for it in patience]
        fit(build(0.0), *stoppers, callback, count=2, epochs=5)
        return callback.trainer.finished_epochs

    assert [epochs(1), epochs(1), epochs(2), epochs()] == [2, 2, 3, 5]


@pytest.mark.parametrize(
    "event",
    ["on_epoch_begin", "on_train_batch_end", "on_epoch_end", "on_eval_batch_begin", "on_eval_end"],
)
def test_nothing_is_left_behind_when_another_callback_raises(event, tmp_path):
    failing, model = callbacks.Callback(), build()
    setattr(failing, event, lambda *_: crash(None))
    last = On(on_error=lambda it, error: (type(error), it.mode), teardown=lambda _: "teardown")
    handler, attributes = signal.getsignal(signal.SIGTERM), set(vars(model))
    callback = HookCallback([last], work_dir=tmp_path)
    with pytest.raises(Crash):
        fit(model, callback, failing, accumulate_grad_batches=2)
    assert last.seen == [(Crash, "train"), "teardown"]
    assert signal.getsignal(signal.SIGTERM) is handler
    assert not any(callable(vars(model)[it]) for it in vars(model).keys() - attributes)
    assert not any(it.grad is not None and it.grad.numpy().any() for it in model.parameters())
    again = HookCallback(work_dir=tmp_path)  # the folder is not locked
    fit(model, again, accumulate_grad_batches=2)
    assert again.trainer.step == 6


def test_an_error_in_the_network_reaches_the_hooks():
    model, last = build(), On(on_error=lambda it, error: it.task)
    model.network.forward = lambda x: crash(None)
    for call in (model.fit, model.evaluate, model.predict):
        with pytest.raises(Crash):
            call(Points(2), verbose=0, callbacks=[HookCallback([last])])
    assert last.seen == ["fit", "evaluate", "predict"]


def test_sigterm_saves_after_the_update(tmp_path):
    class Terminate(callbacks.Callback):
        def on_train_batch_begin(self, step, logs=None):
            if step == 2:
                signal.raise_signal(signal.SIGTERM)

    callback = HookCallback(work_dir=tmp_path)
    with pytest.raises(Preempted):
        fit(build(), Terminate(), callback, accumulate_grad_batches=2)
    assert callback.trainer.checkpoint_steps() == [2]


def test_paddles_own_output_still_appears(tmp_path, capsys):
    fit(build(), HookCallback([EvalHook(3)]), verbose=2, log_freq=1, save_dir=str(tmp_path))
    assert capsys.readouterr().out.count("step 5/5") == 2
    assert sorted(it.stem for it in tmp_path.glob("*.pdparams")) == ["0", "1", "final"]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_before_update_has_the_gradients_that_paddle_applies(accumulate):
    def look(trainer):
        before.append(trainer.get_weights())
        if trainer.step == 1:
            trainer.skip_update()
        return trainer.to_numpy(trainer.gradients())

    model, before = build(), []
    optimizer = paddle.optimizer.SGD(0.5, model.parameters())
    model.prepare(optimizer, paddle.nn.CrossEntropyLoss())
    callback = HookCallback([hook := On(before_update=look)])
    fit(model, callback, count=6 * accumulate, epochs=1, accumulate_grad_batches=accumulate)
    after = [*before[1:], callback.trainer.get_weights()]
    assert (len(hook.seen), callback.trainer.updates) == (3, 2)
    for step, rate in enumerate([0.5, 0.0, 0.5]):
        for name, gradient in hook.seen[step].items():
            assert np.abs(gradient).max() > 0
            np.testing.assert_allclose(
                after[step][name], before[step][name] - rate * gradient, atol=1e-6
            )


@pytest.mark.parametrize(
    ("listed", "error", "text"),
    [
        (lambda: [HookCallback([BackwardHook(2)])], UnsupportedError, "makes the update"),
        (lambda: [HookCallback(), HookCallback()], ConfigError, "one HookCallback"),
        (lambda: [HookCallback(LrHook())], ConfigError, "list of hooks"),
        (lambda: [HookCallback([LrHook])], ConfigError, "instance"),
        (
            lambda: [HookCallback([LrHook()]), callbacks.LRScheduler(False, True)],
            ConfigError,
            "two owners",
        ),
    ],
)
def test_refusals_come_before_any_update(listed, error, text):
    model = build(paddle.optimizer.lr.ExponentialDecay(0.5, 0.5))
    before = weights(model)
    with pytest.raises(error, match=text):
        fit(model, *listed())
    assert weights(model) == before
    fit(model, epochs=1)
    assert weights(model) != before


def test_a_rollback_into_an_earlier_epoch_still_finishes_the_run(tmp_path):
    asked = []

    def go_back(trainer):
        if not asked:
            asked.append(trainer.request_rollback(before_step=6))

    plain, model = build(), build()
    fit(plain, epochs=3)
    callback = HookCallback([at_step(12, go_back)], work_dir=tmp_path)
    fit(model, callback, epochs=3)
    assert (asked, callback.trainer.step) == ([None], 15)
    assert weights(model) == weights(plain)


def test_the_example(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[4] / "examples/paddle_model_fit.py"))
    history = example["main"](str(tmp_path), epochs=2)
    assert history.steps["val/acc"] == [30, 60]
    assert history["val/acc"][-1] > 0.7


def test_what_a_callback_does_as_an_epoch_begins_is_done_once(tmp_path):
    class Decay(callbacks.Callback):
        count = 0

        def on_epoch_begin(self, epoch, logs=None):
            self.count += 1
            self.model._optimizer.set_lr(self.model._optimizer.get_lr() / 2)
            first = self.model.parameters()[0]
            first.set_value(first * 0.9 + paddle.rand([]) / self.count)

        def state_dict(self):
            return {"count": self.count}

        def set_state_dict(self, state):
            self.count = state["count"]

    def run(*more):
        fit(model := build(dropout=0.3), Decay(), *more, epochs=3, shuffle=False)
        return weights(model)

    with pytest.raises(Crash):
        run(HookCallback([CheckpointHook(7), crash_after(7)], work_dir=tmp_path))
    assert run(HookCallback([CheckpointHook(7), crash_after(99)], work_dir=tmp_path)) == run()


def test_the_results_that_paddle_saves_are_the_average_that_was_scored(tmp_path):
    callback = HookCallback([ModelEmaHook(0.9)])
    stopper = callbacks.EarlyStopping(patience=9, verbose=0)
    fit(model := build(), stopper, callback, save_dir=str(tmp_path))
    trained, losses = weights(model), callback.trainer.history["val/loss"]
    for name, wanted in (("best_model", min(losses)), ("final", losses[-1])):
        model.network.set_state_dict(paddle.load(f"{tmp_path}/{name}.pdparams"))
        assert scores(model, Points(7, 1))[0] == pytest.approx(wanted, rel=1e-5)
    model.network.set_state_dict(paddle.load(f"{tmp_path}/1.pdparams"))
    assert weights(model) == trained
