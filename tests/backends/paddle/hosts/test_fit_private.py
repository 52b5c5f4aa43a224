"""Pins what HookCallback and from_callback take from Paddle's private API."""

import inspect

import numpy as np
import paddle
import pytest
from paddle import callbacks
from paddle.distributed.fleet import auto

from hookcore.backends.paddle._hosts import _private as _private_fit
from hookcore.hosts import patched

BATCHES = [(np.ones((2, 1), "f4"), np.zeros((2, 1), "f4"))] * 3


@pytest.fixture
def model():
    network = paddle.nn.Linear(1, 1)
    model = paddle.Model(network)
    model.prepare(paddle.optimizer.SGD(0.1, network.parameters()), paddle.nn.MSELoss())
    return model


class Finds(callbacks.Callback):
    def set_params(self, params):
        self.call = _private_fit.call_in_progress(self.model)


def test_call_in_progress(model):
    finds, val = Finds(), BATCHES[:1]
    model.fit(BATCHES, val, eval_freq=3, accumulate_grad_batches=2, verbose=0, callbacks=finds)
    task, listed, train_data, val_data, *numbers = finds.call
    assert (task, numbers) == ("fit", [3, 2])
    assert finds in list(listed) and train_data is BATCHES and val_data is val
    for task in ("evaluate", "predict"):
        getattr(model, task)(BATCHES, verbose=0, callbacks=finds)
        assert finds.call.task == task
    assert _private_fit.call_in_progress(model) is None


def test_every_event_and_pass_can_be_taken(model):
    events, passes = [], []

    class Takes(callbacks.Callback):
        def set_params(self, params):
            listed = _private_fit.call_in_progress(self.model).callbacks
            _private_fit.take_events(listed, lambda name, *_: events.append(name))

    def run_pass(loader, listed, mode):
        passes.append(mode)
        return original(loader, listed, mode, {})

    with patched(model, _private_fit.PASS_METHOD, run_pass) as original:
        model.fit(BATCHES[:1], BATCHES[:1], verbose=0, callbacks=Takes())
        model.predict(BATCHES[:1], verbose=0, callbacks=Takes())
    assert passes == ["train", "eval", "predict"]
    assert sorted(events) == sorted(it for it in vars(callbacks.Callback) if it.startswith("on_"))
    assert _private_fit.PASS_METHOD not in vars(model)


def test_num_iters_can_be_taken(model):
    seen = []

    class Takes(callbacks.Callback):
        def on_train_batch_begin(self, step, logs=None):
            seen.append(_private_fit.take_num_iters(self.model))

    model.fit(BATCHES, num_iters=1, verbose=0, callbacks=Takes())
    assert seen == [1, None, None]


def test_parts_of_a_model(model):
    optimizer, loss = paddle.optimizer.SGD(0.1, model.parameters()), paddle.nn.MSELoss()
    metric = paddle.metric.Accuracy()
    model.prepare(optimizer, loss, metric)
    assert _private_fit.optimizer_of(model) is optimizer
    assert _private_fit.loss_of(model) is loss
    assert _private_fit.metrics_of(model) == [metric]
    assert _private_fit.split_batch(model, [1, (2, 3)]) == ([1], [2, 3])
    _private_fit.begin_evaluation(model, BATCHES)
    assert model._test_dataloader is BATCHES
    assert "self.model._test_dataloader" in inspect.getsource(type(model._adapter).eval_batch)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_loss_scaler_is_the_one_that_training_uses(model):
    assert _private_fit.loss_scaler(model) is None
    model.prepare(_private_fit.optimizer_of(model), paddle.nn.MSELoss(), amp_configs="O1")
    scaler = _private_fit.loss_scaler(model)
    model.train_batch(*([it] for it in BATCHES[0]))
    assert isinstance(scaler, paddle.amp.GradScaler) and model._scaler is scaler


def test_callbacks_find_the_optimizer(model):
    holder, scheduler = _private_fit.HasOptimizer(), paddle.optimizer.lr.ExponentialDecay(1, 0.5)
    holder.optimizer = paddle.optimizer.SGD(scheduler, model.parameters())
    stepper = callbacks.LRScheduler()
    stepper.set_model(holder)
    stepper.on_train_batch_end(0)
    assert scheduler.last_lr == 0.5


def test_a_progress_bar_can_start_at_an_epochs_end(capsys):
    bar = callbacks.ProgBarLogger(verbose=3)
    bar.set_params({"epochs": 1, "steps": 4, "metrics": ["loss"]})
    bar.on_train_begin()
    bar.on_epoch_begin(0)
    _private_fit.skip_into_epoch(bar, 4)
    bar.on_epoch_end(0, {})
    assert "step 4/4" in capsys.readouterr().out


def test_the_engine_keeps_its_network():
    # Building a real one would switch this whole process to static mode.
    assert "self._model = model" in inspect.getsource(auto.Engine.__init__)
