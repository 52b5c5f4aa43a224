"""Paddle's callbacks as hooks."""

import numpy as np
import paddle
import pytest
from paddle import callbacks

from hookcore import ConfigError, UnsupportedError
from hookcore.backends.paddle import HookCallback, from_callback
from hookcore.conformance import load_kit
from hookcore.conformance._fixtures import (
    Crash,
    On,
    Stream,
    crash_after,
    dot_trainer,
    mean_output,
    ones,
    rows,
    scores,
    w_of,
)
from hookcore.hooks import CheckpointHook, LrHook


@pytest.fixture(scope="module")
def native():
    return load_kit("paddle")


class Events(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []
        for event in vars(callbacks.Callback):
            if event.startswith("on_"):
                setattr(self, event, lambda *it, event=event: self.seen.append((event, *it)))


def with_size(model, batch):
    return {"loss": model(batch).mean(), "size": batch.mean()}


def test_events_and_logs(kit):
    events = Events()
    trainer = dot_trainer(kit, from_callback(events), lr=1.0, w=[1.0], loss_fn=with_size)
    trainer.fit([*rows(2, size=3), *rows(6)], [*rows(1), *rows(5, size=3)], max_epochs=1)
    last = {"step": 1, "batch_size": 1}
    assert events.seen[:-1] == [
        ("on_train_begin", None),
        ("on_epoch_begin", 0, None),
        ("on_train_batch_begin", 0, {}),
        ("on_train_batch_end", 0, {"loss": [2], "size": 2, "step": 0, "batch_size": 3}),
        ("on_train_batch_begin", 1, {}),
        ("on_train_batch_end", 1, {"loss": [-6], "size": 3, **last}),
        ("on_epoch_end", 0, {"loss": [0], "size": 3, **last}),
        ("on_eval_begin", {"steps": 2, "metrics": ["loss", "size"]}),
        ("on_eval_batch_begin", 0, {}),
        ("on_eval_batch_end", 0, {"loss": [-7], "size": 1, "step": 0, "batch_size": 1}),
        ("on_eval_batch_begin", 1, {}),
        ("on_eval_batch_end", 1, {"loss": [-35], "size": 4, "step": 1, "batch_size": 3}),
        ("on_eval_end", {"loss": [-28], "size": 4, "step": 1, "batch_size": 3}),
    ]
    assert events.seen[-1] == ("on_train_end", {"loss": [-6], **last})
    assert (events.params["epochs"], events.params["steps"]) == (1, 2)
    events.seen.clear()
    trainer.predict(ones(1))
    names = ["begin", "batch_begin", "batch_end", "end"]
    assert [it[0] for it in events.seen] == [f"on_predict_{it}" for it in names]


def test_early_stopping_keeps_its_patience_over_a_resume(kit, tmp_path):
    def run(*more, patience=2):
        stopper = from_callback(callbacks.EarlyStopping("score", "max", patience, verbose=0))
        trainer = dot_trainer(kit, scores([1, 3, 2, 2, 2, 2]), stopper, *more, work_dir=tmp_path)
        trainer.fit(ones(1), ones(1), max_epochs=6)
        return trainer.step

    with pytest.raises(Crash):
        run(crash_after(3))
    assert [run(), run(), run(patience=3)] == [4, 4, 5]
    best = paddle.load(str(tmp_path / "best_model.pdparams"), return_numpy=True)
    assert best["w"] == pytest.approx([-0.2])


def test_model_checkpoint_writes_what_model_loads(native, tmp_path):
    model = native.dot([0.0])
    saver = from_callback(callbacks.ModelCheckpoint(2, str(tmp_path)))
    trainer = native.trainer(
        model, native.optimizer(model, "momentum", 0.1), mean_output, hooks=[saver]
    )
    trainer.fit(ones(1), max_epochs=3)
    assert sorted(it.stem for it in tmp_path.glob("*.pdopt")) == ["0", "2", "final"]
    other = paddle.Model(native.dot([5.0]))
    other.load(str(tmp_path / "0"))
    assert other.network.w.item() == pytest.approx(-0.1)


@pytest.mark.parametrize(("by_step", "steps"), [(True, [0, 1, 2, 3]), (False, [0, 0, 1, 1])])
def test_lr_scheduler_steps_once_also_over_a_resume(native, tmp_path, by_step, steps):
    def run(*more):
        model, scheduler = native.dot([0.0]), paddle.optimizer.lr.ExponentialDecay(1.0, 0.5)
        hooks = [from_callback(callbacks.LRScheduler(by_step, not by_step)), CheckpointHook(1)]
        optimizer = native.optimizer(model, "sgd", scheduler)
        trainer = native.trainer(
            model, optimizer, mean_output, hooks=[*hooks, *more], work_dir=tmp_path
        )
        trainer.fit(ones(2), max_epochs=2)
        return w_of(trainer)

    with pytest.raises(Crash):
        run(crash_after(3))
    assert run() == -sum(0.5**it for it in steps)


def test_reduce_lr_on_plateau_reduces_the_steps_themselves(native):
    reducer = callbacks.ReduceLROnPlateau("score", 0.5, patience=1, verbose=0, mode="max")
    trainer = dot_trainer(native, scores([1, 1, 1, 1]), from_callback(reducer), lr=1.0)
    trainer.fit(ones(1), ones(1), max_epochs=4)
    assert w_of(trainer) == -(1 + 1 + 0.5 + 0.25)


def test_reduce_lr_on_plateau_beside_hook_callback(native):
    model = paddle.Model(native.dot([0.0]))
    model.prepare(native.optimizer(model.network, "sgd", 1.0), lambda output: output.mean())
    reducer = callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, verbose=0, mode="max")
    model.fit(ones(1), ones(1), epochs=4, verbose=0, callbacks=[reducer, HookCallback()])
    assert model.network.w.item() == -(1 + 1 + 0.5 + 0.25)


def test_prog_bar_logger_prints_also_after_a_resume_in_mid_epoch(native, tmp_path, capsys):
    def run(**limit):
        logger = from_callback(callbacks.ProgBarLogger(verbose=3))
        trainer = dot_trainer(native, logger, lr=1.0, loss_fn=with_size, work_dir=tmp_path)
        trainer.fit(ones(3), ones(2), **limit)
        trainer.predict(ones(2))

    run(max_iters=1)
    run(max_epochs=2)
    printed = capsys.readouterr().out
    assert "Epoch 1/2\nstep 2/3 - loss: -1.0000" in printed
    assert "step 3/3 - loss: -4.0000 - size: 1.0000" in printed
    assert printed.count("Predict samples: 2") == 2


def test_a_callbacks_own_state_is_saved(native, tmp_path):
    class Counts(callbacks.Callback):
        count = 0

        def on_epoch_end(self, epoch, logs=None):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def set_state_dict(self, state):
            self.count = state["count"]

    for epochs in (2, 3):
        counts = Counts()
        hook = from_callback(counts)
        dot_trainer(native, hook, work_dir=tmp_path).fit(ones(1), max_epochs=epochs)
        assert counts.count == epochs
    assert not any(it.endswith("_iter") for it in hook.get_triggered_stages())


def test_other_hooks_evaluations_do_not_count(native):
    events, other = Events(), On(after_train_iter=lambda it: it.evaluate(ones(1), name="other"))
    dot_trainer(native, other, from_callback(events)).fit(ones(2), ones(1), max_epochs=1)
    assert [it[1]["loss"] for it in events.seen if it[0] == "on_eval_end"] == [[np.float32(-0.2)]]


@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda model: model.summary(), "model.summary"),
        (lambda model: setattr(model, "num_iters", 1), "model.num_iters"),
        (lambda model: model.save("x", training=False), "training=False"),
    ],
)
def test_what_is_not_provided_is_named(native, action, named):
    class Curious(callbacks.Callback):
        def on_train_begin(self, logs=None):
            assert not hasattr(self.model, "summary")
            action(self.model)

    with pytest.raises(UnsupportedError, match=f"Curious uses .*{named}"):
        dot_trainer(native, from_callback(Curious())).fit(ones(1), max_epochs=1)


def test_refusals_name_our_hook(native, any_kit):
    with pytest.raises(UnsupportedError, match="Use LrHook"):
        dot_trainer(any_kit, from_callback(callbacks.LRScheduler()))
    scheduled = paddle.optimizer.lr.ExponentialDecay(1.0, 0.5)
    for kit, rate in ((any_kit, 0.1), (native, scheduled)):
        with pytest.raises(UnsupportedError, match="ReduceLrOnPlateauHook"):
            dot_trainer(kit, from_callback(callbacks.ReduceLROnPlateau()), lr=rate)
    with pytest.raises(UnsupportedError, match="ProgressHook"):
        trainer = dot_trainer(native, from_callback(callbacks.ProgBarLogger()))
        trainer.fit(Stream(ones(1)), max_iters=1)
    with pytest.raises(ConfigError, match="both control the learning rate"):
        dot_trainer(native, from_callback(callbacks.LRScheduler()), LrHook())
    for wrong in (callbacks.EarlyStopping, LrHook(), HookCallback()):
        with pytest.raises(ConfigError, match=r"instance of|holds hooks"):
            from_callback(wrong)
