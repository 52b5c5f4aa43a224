"""The auto-parallel Engine does not start on a CPU, so its order of calls is replayed."""

import signal
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.distributed.auto_parallel.static.callbacks import config_callbacks

from hookcore import HookcoreWarning, UnsupportedError
from hookcore.backends.paddle import HookCallback
from hookcore.conformance._fixtures import Crash, On, at_step
from hookcore.conformance._replay import Diary
from hookcore.hooks import EarlyStopHook, LrHook


@pytest.fixture
def engine():
    return SimpleNamespace(_model=paddle.nn.Linear(1, 1), optimizer=None)


def evaluate(engine, callback, parts=2):
    listed = config_callbacks([callback], engine, batch_size=4, verbose=0, metrics=["loss", "acc"])
    listed.on_begin("eval", {"steps": 2, "metrics": ["loss", "acc"]})
    logs = {}
    for step in range(2):
        for _ in range(parts):
            listed.on_batch_begin("eval", step, logs)
        logs = {"step": step + 1, "loss": np.array(step + 1.0), "acc": 0.25 * step, "fetches": {}}
        listed.on_batch_end("eval", step, logs)
    listed.on_end("eval", logs)
    return logs


def fit(engine, callback, epochs=2, fails=False):
    listed = config_callbacks(
        [callback], engine, batch_size=4, epochs=epochs, steps=2, verbose=0, acc_step=2
    )
    listed.on_begin("train")
    for epoch in range(epochs):
        logs = {}
        listed.on_epoch_begin(epoch)
        for step in range(2):
            for part in range(2):
                listed.on_batch_begin("train", step, logs)
                if fails:
                    raise Crash
                loss = np.array(2.0 * step + part)
                logs = {"epoch": epoch, "step": step + 1, "lr": 0.1, "loss": loss, "fetches": {}}
                listed.on_batch_end("train", step, logs)
        logs.update({f"val_{name}": it for name, it in evaluate(engine, callback).items()})
        listed.on_epoch_end(epoch, logs)
    listed.on_end("train", logs)


def test_evaluation_comes_before_the_epochs_end(engine):
    diary = Diary(lambda _: None)
    callback = HookCallback([diary])
    fit(engine, callback)
    iterations = ["before_iter", "after_iter"] * 2
    epoch = [
        *((it, "train") for it in ["before_epoch", *iterations]),
        *((it, "val") for it in ["before_epoch", *iterations, "after_epoch"]),
        ("after_epoch", "train"),
    ]
    assert [it[:2] for it in diary.entries] == epoch * 2
    history = callback.trainer.history
    assert [history[it] for it in ("train/loss", "val/loss", "val/acc")] == [
        [1.5, 1.5],
        [1.5, 1.5],
        [0.25, 0.25],
    ]
    assert history.steps["val/loss"] == [2, 4]


def test_evaluate_and_predict_alone(engine):
    seen = On(after_predict_iter=lambda it: it.outputs, teardown=lambda it: it.task)
    callback = HookCallback([seen], eval_name="test")
    evaluate(engine, callback)
    assert callback.trainer.metrics.latest("test/loss") == 1.5
    listed = config_callbacks([callback], engine, verbose=0)
    listed.on_begin("predict", {"steps": 1})
    listed.on_batch_begin("predict", 0, {})
    logs = {"step": 1, "outputs": {"out0": 7}, "fetches": {}}
    listed.on_batch_end("predict", 0, logs)
    listed.on_end("predict", logs)
    assert seen.seen == ["evaluate", {"out0": 7}, "predict"]


@pytest.mark.parametrize(
    ("hook", "step"),
    [(at_step(1, lambda it: it.request_stop()), 1), (EarlyStopHook("val/loss", "min", 1), 4)],
)
def test_a_stop_ends_the_hooks_with_a_warning(engine, hook, step):
    ended = On(after_run=lambda it: it.step)
    with pytest.warns(HookcoreWarning, match="cannot be stopped"):
        fit(engine, HookCallback([hook, ended]), epochs=4)
    assert ended.seen == [step]


def test_an_exception_in_the_engine_leaves_no_handler_and_is_closed_by_the_next_call(engine):
    last = On(on_error=lambda *_: "error", after_run=lambda it: it.step)
    callback, handler = HookCallback([last]), signal.getsignal(signal.SIGINT)
    with pytest.raises(Crash):
        fit(engine, callback, fails=True)
    assert signal.getsignal(signal.SIGINT) is handler
    fit(engine, callback)
    assert last.seen == ["error", 4]


def test_what_the_engine_cannot_give_is_refused(engine, tmp_path):
    with pytest.raises(UnsupportedError, match="work_dir"):
        fit(engine, HookCallback(work_dir=tmp_path))
    with pytest.raises(UnsupportedError, match="learning rate"):
        fit(engine, HookCallback([LrHook(warmup=2)]))
