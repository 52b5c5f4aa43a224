"""HookCallback in the real auto-parallel Engine, measured against the Engine alone."""

import os
import signal
import subprocess
import sys

import numpy as np
import paddle
import pytest
from paddle.distributed.auto_parallel.static import callbacks as theirs

from hookcore import ArrayLoader, UnsupportedError
from hookcore.backends.paddle import HookCallback, Trainer, from_callback
from hookcore.conformance._fixtures import Crash, On, at_step, crash_after, logged_rows
from hookcore.conformance.kits.hosts.paddle_engine_kit import cpu_engine, static_mode
from hookcore.hooks import EvalHook, LogHook, LrHook


class Points(paddle.io.Dataset):
    def __init__(self, count):
        self.x = np.random.default_rng(count).normal(size=(count, 4)).astype("float32")
        self.y = (self.x[:, :1] > 0).astype("int64")

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


TRAIN, VAL = Points(16), Points(8)
START = np.linspace(-1, 1, 8, dtype="float32").reshape(4, 2)


class Events(paddle.callbacks.Callback):
    def __init__(self):
        self.seen, self.losses = [], []

    def on_train_batch_end(self, step, logs):
        self.seen.append((logs["epoch"], step, logs["step"], round(logs["lr"], 6), logs["acc"]))
        self.losses.append(float(logs["loss"]))

    def on_eval_end(self, logs):
        self.seen.append("evaluated")

    def on_epoch_end(self, epoch, logs):
        self.seen.append((epoch, sorted(logs)))


@pytest.fixture
def engine():
    def engine(rate=0.1, kind=paddle.optimizer.SGD):
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            start = paddle.ParamAttr(initializer=paddle.nn.initializer.Assign(START))
            network, loss = paddle.nn.Linear(4, 2, start), paddle.nn.CrossEntropyLoss()
            return cpu_engine(network, loss, kind(rate), paddle.metric.Accuracy())

    with static_mode():
        yield engine


def fit(engine, *callbacks, epochs=2, **options):
    events = Events()
    events.result = engine.fit(
        TRAIN, batch_size=4, epochs=epochs, verbose=0, callbacks=[*callbacks, events], **options
    )
    return events


def logits(trainer, data):
    weights = trainer.get_weights()
    return data.x @ weights["weight"] + weights["bias"]


@pytest.mark.parametrize("options", [{}, {"valid_data": VAL, "valid_freq": 2}])
def test_training_and_the_other_callbacks_events_are_the_engines(engine, options):
    def halving():
        return engine(paddle.optimizer.lr.StepDecay(0.1, 3, 0.5))

    alone, callback = fit(halving(), **options), HookCallback()
    hooked = fit(halving(), callback, **options)
    assert (hooked.seen, hooked.losses) == (alone.seen, alone.losses)
    assert hooked.result.history["loss"] == alone.result.history["loss"]
    means = np.mean(np.reshape(alone.losses, (2, 4)), 1)
    assert callback.trainer.history["train/loss"] == pytest.approx(means)


def test_evaluate_and_predict(engine):
    host, modes = engine(), On(after_iter=lambda it: (it.mode, it.inner_iter, len(it.batch[0])))
    callback = HookCallback([modes])
    fit(host, callback, epochs=1, valid_data=VAL, steps_per_epoch=2)
    scores = logits(callback.trainer, VAL)
    chosen = np.take_along_axis(scores, VAL.y, 1)[:, 0]
    loss, acc = np.mean(np.log(np.exp(scores).sum(1)) - chosen), np.mean(chosen == scores.max(1))
    history = callback.trainer.history
    assert (history["val/loss"], history["val/acc"]) == (pytest.approx([loss]), [acc])
    logs = host.evaluate(VAL, batch_size=4, verbose=0, callbacks=[callback])
    assert (logs["loss"], logs["acc"]) == (pytest.approx(loss), acc)
    outputs = host.predict(VAL, 1, batch_size=4, verbose=0, callbacks=[callback])
    assert np.concatenate([it for [it] in outputs]) == pytest.approx(scores, abs=1e-6)
    assert modes.seen == [(it, at, 4) for it in ("train", "val", "val", "predict") for at in (0, 1)]


def test_a_stop_stops_and_the_engine_can_go_on(engine):
    host = engine()
    stopped = fit(host, HookCallback([at_step(3, lambda it: it.request_stop())]), valid_data=VAL)
    whole = fit(engine())
    assert stopped.losses == whole.losses[:3]
    rest = host.evaluate(paddle.io.Subset(TRAIN, range(12, 16)), batch_size=4, verbose=0)
    assert float(rest["loss"]) == pytest.approx(whole.losses[3])


def test_paddles_early_stopping_is_heard(engine):
    stopping = paddle.callbacks.EarlyStopping("loss", "max", patience=1, verbose=0)
    assert len(fit(engine(), HookCallback(), stopping, epochs=9, valid_data=VAL).losses) == 8


@pytest.mark.parametrize("step", [3, 4])
def test_a_new_engine_resumes(engine, tmp_path, step):
    def run(folder, *more):
        host = engine(paddle.optimizer.lr.StepDecay(0.1, 3, 0.5), paddle.optimizer.Adam)
        save = On(after_train_iter=lambda it: it.request_checkpoint())
        hooks = [LogHook(every=2), EvalHook(3), save, *more]
        return fit(host, HookCallback(hooks, work_dir=tmp_path / folder), valid_data=VAL)

    whole, handler = run("whole"), signal.getsignal(signal.SIGTERM)
    with pytest.raises(Crash):
        run("broken", crash_after(step))
    assert signal.getsignal(signal.SIGTERM) is handler
    resumed = run("broken")
    assert (
        resumed.losses == whole.losses[step:] and resumed.seen == whole.seen[-len(resumed.seen) :]
    )
    assert resumed.result.history["acc"] == whole.result.history["acc"]
    assert logged_rows(tmp_path / "broken") == logged_rows(tmp_path / "whole")
    assert [it["step"] for it in logged_rows(tmp_path / "whole")] == [2, 3, 4, 6, 8]


@pytest.mark.parametrize("option", ["factor", "scheduler"])
def test_lr_hook(engine, option):
    halving = paddle.optimizer.lr.StepDecay(0.1, 1, 0.5)
    wanted = fit(engine(paddle.optimizer.lr.StepDecay(0.1, 1, 0.5)))
    hook = LrHook(**{option: halving if option == "scheduler" else lambda t: 0.5**t})
    found = fit(engine(), HookCallback([hook]))
    assert (found.losses, found.seen) == (wanted.losses, wanted.seen)


def test_the_engines_own_error_reaches_the_hooks(engine):
    def spoil(trainer):
        trainer.batch = [np.zeros((4, 9), "float32"), trainer.batch[1]]

    errors = On(on_error=lambda trainer, error: type(error))
    with pytest.raises(ValueError, match="dimension"):
        fit(engine(), HookCallback([at_step(1, spoil, "before_train_iter"), errors]))
    assert errors.seen == [ValueError]


def test_gradients_are_refused(engine):
    with pytest.raises(UnsupportedError, match="before_update"):
        fit(engine(), HookCallback([On(before_update=print)]))


SCRIPT = """
import sys, numpy as np, paddle
from hookcore.backends.paddle import HookCallback
from hookcore.conformance.kits.hosts.paddle_engine_kit import cpu_engine
data = [(np.ones(4, "float32") * at, np.array([at % 2])) for at in range(8)]
data = paddle.io.Subset(data, range(8))
with paddle.LazyGuard():
    network = paddle.nn.Sequential(paddle.nn.Linear(4, 2))
optimizer = paddle.optimizer.Adam(0.1, parameters=network.parameters())
engine = cpu_engine(network, paddle.nn.CrossEntropyLoss(), optimizer)
callback = HookCallback(work_dir=sys.argv[1])
engine.fit(data, batch_size=4, epochs=2, valid_data=data, verbose=0, callbacks=[callback])
np.save(sys.argv[1] + "/scores.npy", engine.predict(data, 1, batch_size=4, verbose=0)[0][0])
"""


def test_a_lazy_network_whose_weights_move_to_the_trainer(tmp_path):
    environment = {**os.environ, "FLAGS_enable_pir_api": "0"}
    subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path], env=environment, check=True, timeout=120
    )
    trainer = Trainer(paddle.nn.Sequential(paddle.nn.Linear(4, 2)), None, None)
    trainer.load_weights(tmp_path)
    [scores] = trainer.predict([np.arange(4, dtype="float32")[:, None].repeat(4, 1)])
    assert scores == pytest.approx(np.load(tmp_path / "scores.npy"), abs=1e-6)


# The Engine's five callbacks in the Trainer


def train_with(callback, *hooks, rate=0.1, epochs=2, **options):
    network = paddle.nn.Linear(4, 2)
    trainer = Trainer(
        network,
        paddle.optimizer.SGD(rate, network.parameters()),
        lambda model, batch: paddle.nn.functional.cross_entropy(model(batch[0]), batch[1]),
        hooks=[from_callback(callback), *hooks],
        **options,
    )
    trainer.fit(*(ArrayLoader((it.x, it.y), 4) for it in (TRAIN, VAL)), max_epochs=epochs)
    return trainer


def test_progress_bar(capsys):
    train_with(theirs.ProgBarLoggerAuto())
    printed = capsys.readouterr().out
    assert "step 4/4" in printed and "lr: 0.1" in printed and "Eval samples: 8" in printed


def test_scheduler():
    rates = On(before_train_iter=lambda it: it.lr)
    train_with(theirs.LRSchedulerAuto(), rates, rate=paddle.optimizer.lr.StepDecay(0.1, 1, 0.5))
    assert rates.seen == pytest.approx([0.1 * 0.5**t for t in range(8)])


def test_history(tmp_path):
    train_with(theirs.History(), work_dir=tmp_path, epochs=1)
    history = theirs.History()
    trainer = train_with(history, work_dir=tmp_path)
    assert history.model.history is history and history.epoch == [0, 1]
    for name, ours in {"loss": "train/loss", "val_loss": "val/loss"}.items():
        assert history.history[name] == pytest.approx(trainer.history[ours])


def test_checkpoint(tmp_path):
    trainer = train_with(theirs.ModelCheckpointAuto(2, str(tmp_path)))
    assert sorted(it.name for it in tmp_path.iterdir()) == ["epoch1.pdparams", "final.pdparams"]
    saved = paddle.load(str(tmp_path / "final.pdparams"), return_numpy=True)
    assert (saved["weight"] == trainer.get_weights()["weight"]).all()


def test_profiler(capsys):
    train_with(theirs.Profiler(timer_only=True))
    assert capsys.readouterr().out.count("samples/s") == 8
