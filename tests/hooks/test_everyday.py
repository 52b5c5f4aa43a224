"""What the scenarios of the everyday hooks leave out, since it does not depend on the backend."""

import json
import logging
import sys
from collections import namedtuple
from functools import partial

import numpy as np
import pytest

import hookcore
from hookcore import HOOKS, ConfigError, Hook, HookcoreWarning, NonFiniteError, build_hooks, on
from hookcore.conformance import check_hook
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash_after,
    dot_trainer,
    logged_rows,
    mlp_trainer,
    ones,
    pair_trainer,
    pair_values,
    rows,
    samples,
    squared_error,
    w_of,
)
from hookcore.hooks import (
    CheckpointHook,
    EarlyStopHook,
    EvalHook,
    FreezeHook,
    LayerStatsHook,
    LogHook,
    PredictionWriterHook,
    SwaHook,
    SystemStatsHook,
    TimeLimitHook,
)
from hookcore.hooks._training import time_limit as _time_limit


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: on(print), "needs a stage"),
        (lambda: on("after_trian_iter"), "Did you mean 'after_train_iter'"),
        (lambda: on("on_epoch_end"), "Did you mean 'after_train_epoch'"),
        (lambda: on("after_run", every=2), "nothing for every=2 to count"),
        (lambda: on("after_train_iter", "2 epochs"), "iterations or a time"),
        (lambda: on("after_train_epoch", "5 min"), "a number of epochs"),
        (lambda: on("after_run")(lambda: 0), r"define it as <lambda>\(trainer\)"),
        (lambda: on("after_run")(lambda it: (yield)), "would never run"),
        (lambda: on("after_run")(on("before_run")(id)), "For several stages"),
        (lambda: EvalHook(max_batches=0), "max_batches must be a whole number"),
        (lambda: EvalHook(at_start="no"), "True or False"),
        (lambda: TimeLimitHook("3 epochs"), "limit must be a time"),
        (lambda: TimeLimitHook(-1), "limit must be a time"),
        (lambda: TimeLimitHook("1 min", margin="2 min"), "leaves nothing"),
        (lambda: FreezeHook(None), "a name or a list"),
        (lambda: FreezeHook("a", "5 min"), "until must be a number of iterations"),
        (lambda: FreezeHook("a", -1), "until must be a number of iterations"),
        (lambda: SwaHook(0.75), "start must be a number of iterations"),
        (lambda: SwaHook(1, "5 min"), "every must be iterations or epochs"),
        (lambda: LayerStatsHook(0), "LayerStatsHook: The interval"),
        (lambda: PredictionWriterHook("s3://bucket"), "must be a local path"),
        (lambda: PredictionWriterHook(None), "needs a folder"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(HOOKS, "_registered", {})


def test_a_configuration_names_each(any_kit, registry, tmp_path):
    steps = []

    @HOOKS.register()
    @on("after_train_iter", every=1)
    def note(trainer):
        steps.append(trainer.step)

    (tmp_path / "hooks.yaml").write_text(f"""
        - {{type: note, every: 3}}
        - {{type: EvalHook, max_batches: 1, at_start: yes}}
        - {{type: TimeLimitHook, limit: 8 h, margin: 5 min}}
        - {{type: FreezeHook, pattern: [a], until: 1 epoch}}
        - {{type: SwaHook, start: 5, every: 1}}
        - {{type: LayerStatsHook, every: 2, pattern: b}}
        - {{type: SystemStatsHook, every: 2}}
        - {{type: PredictionWriterHook, folder: {tmp_path}}}
    """)
    trainer = pair_trainer(any_kit, *build_hooks(tmp_path / "hooks.yaml"))
    history = trainer.fit(ones(3), rows(1, 9), max_epochs=2)
    close([*steps, *pair_values(trainer)], [3, 6, -0.25, -0.55])
    close(history["val/loss"], [0, -0.3, -0.9])
    assert isinstance(note, Hook) and note.name == "note"


def test_a_built_in_hooks_name_is_taken_only_on_purpose(registry):
    own = type("FreezeHook", (Hook,), {})
    with pytest.raises(ConfigError, match="replace=True"):
        HOOKS.register()(own)
    assert HOOKS.register(replace=True)(own) is HOOKS.get("FreezeHook") is own


def test_a_function_may_take_the_stages_further_arguments(any_kit, tmp_path):
    seen = []
    short = hookcore.on("after_checkpoint")(lambda trainer: seen.append(trainer.step))
    whole = on("after_checkpoint", priority="HIGH")(lambda trainer, path: seen.append(path.name))
    dot_trainer(any_kit, short, whole, work_dir=tmp_path).fit(ones(2), max_epochs=1)
    assert seen == ["step-00000002", 2]
    check_hook(partial(on("before_update", 2), lambda it: it.log({"n": it.grad_norm()})), any_kit)


# Evaluation


def test_two_lengths_of_evaluation_are_refused(any_kit):
    with pytest.raises(ConfigError, match="scores of different data"):
        dot_trainer(any_kit, EvalHook("1 epoch"), EvalHook(5, max_batches=2))


def test_short_evaluations_of_a_shuffled_loader_resume(kit, tmp_path):
    def fit(work_dir, *more):
        hooks = EvalHook(1, max_batches=2, at_start=True), CheckpointHook(1), *more
        data = kit.loader(list(np.arange(20, dtype="f4")[:, None]), 2, shuffle=True)
        trainer = dot_trainer(kit, *hooks, w=[1.0], seed=0, work_dir=work_dir)
        return trainer.fit(ones(3), data, max_epochs=1)

    with pytest.raises(Crash):
        fit(tmp_path, crash_after(2))
    equal(fit(tmp_path), fit(tmp_path / "unbroken"))


# Time limits


@pytest.mark.parametrize("every", [1, 7, None])
def test_the_run_ends_within_its_limit_and_uses_most_of_it(any_kit, monkeypatch, tmp_path, every):
    now = [0.0]

    def takes(seconds):
        return lambda *_: now.__setitem__(0, now[0] + seconds)

    monkeypatch.setattr(_time_limit, "monotonic", lambda: now[0])
    monkeypatch.setattr("hookcore._run.session.perf_counter", lambda: now[0])
    work = On(before_train_iter=takes(10), before_val_iter=takes(20), before_checkpoint=takes(30))
    compiles = at_step(0, takes(200), "before_train_iter")
    hooks = TimeLimitHook(1000), EvalHook(every), CheckpointHook(every, background=False)
    trainer = dot_trainer(any_kit, *hooks, work, compiles, work_dir=tmp_path)
    trainer.fit(ones(500), {"a": ones(2), "b": ones(1)}, max_epochs=1)
    assert 800 < now[0] <= 1000
    assert trainer.is_paused and trainer.checkpoint_steps()[-1] == trainer.step


def test_a_real_stop_or_the_runs_end_is_no_pause(any_kit):
    trainer = dot_trainer(any_kit, TimeLimitHook(1e-6), at_step(1, lambda it: it.request_stop("x")))
    assert len(trainer.fit(ones(3), ones(1), max_epochs=1)["val/loss"]) == 1
    assert (trainer.stop_reason, trainer.is_paused) == ("x", False)
    trainer = dot_trainer(any_kit, TimeLimitHook(1e-6))
    assert len(trainer.fit(ones(3), ones(1), max_iters=1)["val/loss"]) == 1
    assert (trainer.stop_reason, trainer.is_paused) == (None, False)


def test_a_pause_keeps_the_trained_weights(any_kit):
    stop = EarlyStopHook("val/loss", "max", patience=9, restore_best=True)
    trainer = dot_trainer(any_kit, TimeLimitHook(1e-6), EvalHook(1, at_start=True), stop)
    for w in (-0.1, -0.2, 0):
        trainer.fit(ones(5), ones(1), max_iters=3)
        close(w_of(trainer), w)


# Freezing


@pytest.mark.parametrize(("before", "after", "updates"), [(1, 4, 2), (9, 1, 3), (None, 4, 1)])
def test_until_may_change_between_two_runs(any_kit, tmp_path, before, after, updates):
    pair_trainer(any_kit, FreezeHook("a", before), work_dir=tmp_path).fit(ones(2), max_epochs=1)
    trainer = pair_trainer(any_kit, FreezeHook("a", after), work_dir=tmp_path)
    trainer.fit(ones(2), max_iters=5)
    close(pair_values(trainer), [-0.1 * updates, -0.5])


def test_what_the_user_has_frozen_stays_so_unless_it_is_all(any_kit):
    for pattern, stays in (("0", ["0.bias"]), ("0.bias", [])):
        trainer = mlp_trainer(any_kit, FreezeHook(pattern, 1))
        trainer.set_trainable("0.bias", False)
        trainer.dry_run([samples(4)] * 2)
        trainer.fit([samples(4)], max_epochs=2)
        assert [name for name, it in trainer.parameters().items() if not it.trainable] == stays


def test_what_no_optimizer_holds_is_refused_before_training(any_kit):
    model = any_kit.group(a=any_kit.dot([0.0]), b=any_kit.dot([0.0]))
    optimizer = any_kit.optimizer(model.b, "sgd", 0.1)
    trainer = any_kit.trainer(model, optimizer, lambda *_: 1 / 0, hooks=[FreezeHook("a", 100)])
    with pytest.raises(ConfigError, match=r"No optimizer holds a\.w"):
        trainer.fit(ones(1), max_epochs=1)


def test_checkpoints_leave_out_a_part_until_it_thaws(any_kit, tmp_path):
    for limit, saved in ((2, ["b.w"]), (4, ["a.w", "b.w"]), (5, ["a.w", "b.w"])):
        hooks = FreezeHook("a", 3), CheckpointHook(save_frozen=False)
        trainer = pair_trainer(any_kit, *hooks, work_dir=tmp_path)
        trainer.fit(ones(9), max_iters=limit)
        assert sorted(any_kit.read_weights(tmp_path / f"checkpoints/step-{limit:08d}")) == saved
    close(pair_values(trainer), [-0.2, -0.5])


# Figures


def test_layer_statistics_are_those_of_a_plain_loop(any_kit, tmp_path, caplog):
    import torch

    trainer = mlp_trainer(any_kit, LayerStatsHook(3), LogHook(3), work_dir=tmp_path)
    with caplog.at_level(logging.INFO, "hookcore"):
        trainer.fit([samples(4)], max_epochs=3)
    plain = mlp_trainer(any_kit)
    for _ in range(3):
        before = {name: it.detach().clone() for name, it in plain.model.named_parameters()}
        plain.optimizer.zero_grad()
        squared_error(plain.model, list(map(torch.tensor, samples(4)))).backward()
        plain.optimizer.step()
    [row] = logged_rows(tmp_path)
    for name, it in plain.model.named_parameters():
        wanted = it.norm(), it.grad.norm(), (it - before[name]).norm() / before[name].norm()
        found = [row[f"{kind}/{name}"] for kind in ("weight_norm", "grad_norm", "update_ratio")]
        close(found, [value.item() for value in wanted], name)
    assert "train/loss" in caplog.text and "weight_norm" not in caplog.text


def test_a_tensor_is_named_also_between_two_measurements(any_kit):
    spoil = at_step(1, lambda it: it.set_weights({"b.w": np.array([np.inf], "f4")}))
    with pytest.raises(NonFiniteError) as caught:
        pair_trainer(any_kit, LayerStatsHook(100), spoil).fit(ones(3), max_epochs=1)
    assert "LayerStatsHook: by step 3, b.w is not finite." in caught.value.__notes__


def test_a_spoilt_weight_is_named_before_the_gradients_that_it_spoils(any_kit):
    spoil = at_step(1, lambda it: it.set_weights({"3.bias": np.full(2, np.nan, "f4")}))
    trainer = mlp_trainer(any_kit, LayerStatsHook(2), spoil)
    named = pytest.warns(HookcoreWarning, match=r"is 3\.bias, in its weights before the update")
    with named, pytest.raises(NonFiniteError):
        trainer.fit([samples(4)] * 3, max_epochs=1)


def test_without_psutil_the_extra_is_named(any_kit, monkeypatch):
    monkeypatch.setitem(sys.modules, "psutil", None)
    with pytest.raises(ModuleNotFoundError, match=r"\.\[system\]"):
        dot_trainer(any_kit, SystemStatsHook())


def test_tokens_count_once_if_a_step_fn_returns_its_updates_outputs(any_kit, caplog):
    def loss_fn(model, batch):
        return {"loss": model(batch).mean(), "weight": 7}

    for step_fn in (lambda it: it.update(), lambda it: {"loss": 1.0, "weight": 7}):
        trainer = dot_trainer(any_kit, loss_fn=loss_fn, step_fn=step_fn)
        with caplog.at_level(logging.INFO, "hookcore"):
            trainer.fit(ones(3), max_epochs=1)
        assert trainer.metrics.tokens() == 21 and " tokens/s" in caplog.text


# Predictions


def test_nested_predictions_are_named_by_their_places(any_kit, tmp_path):
    def fn(model, x):
        pair = namedtuple("Pair", "low high")(x - 1, x + 1)
        return {"file": ["a", "bc"], "pair": pair, "boxes": [x, x[:1]], "no": None, "mix": [1, "a"]}

    dot_trainer(any_kit, PredictionWriterHook(tmp_path)).predict(rows(1, size=2), fn)
    with np.load(tmp_path / "batch-000000000.npz") as arrays:
        assert {name: it.tolist() for name, it in arrays.items()} == {
            "file": ["a", "bc"],
            "pair/low": [[0], [0]],
            "pair/high": [[2], [2]],
            "boxes/0": [[1], [1]],
            "boxes/1": [[1]],
            "mix/0": 1,
            "mix/1": "a",
        }


def test_a_prediction_that_fails_is_not_marked_done(any_kit, tmp_path):
    trainer = dot_trainer(any_kit, PredictionWriterHook(tmp_path))
    assert (
        len(trainer.predict(ones(3))) == json.loads((tmp_path / "done.json").read_text())["batches"]
    )
    with pytest.raises(ConfigError, match="Cannot write the prediction 'y'"):
        trainer.predict(rows(1, 2), lambda model, x: {"y": x if x < 2 else object()})
    assert sorted(it.name for it in tmp_path.iterdir()) == ["batch-000000000.npz", "set-aside"]
