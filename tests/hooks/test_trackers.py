import json
import math
import os
import random
import shutil
import threading
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hookcore import ConfigError, HookcoreWarning
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    contents_of,
    crash,
    crash_after,
    dot_trainer,
    ones,
    rows,
)
from hookcore.conformance._tracked import (
    QUIET_WANDB,
    offline_trackers,
    tensorboard_reader,
    wandb_points,
    wandb_records,
)
from hookcore.hooks import CheckpointHook, MlflowHook, RollbackHook, TensorboardLogHook, WandbHook

ODD = {
    "acc@1": 1.0,
    "acc#1": 2.0,
    "acc_1": 3.0,
    "../up": 4.0,
    "_step": 5.0,
    "": 6.0,
    "n" * 300: 7.0,
}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with offline_trackers(tmp_path_factory.mktemp("trackers")):
        yield


@pytest.fixture(scope="module")
def client(tmp_path_factory, offline):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'shared.db'}")


def mlflow_hook(client, **options):
    return MlflowHook(1, tracking_uri=client.tracking_uri, **options)


def steps_in(client, hook, name="train/loss"):
    return sorted(it.step for it in client.get_metric_history(hook.run_id, name))


@pytest.mark.parametrize("saves_step_0", [False, True])
def test_a_start_from_step_0_opens_a_new_tracked_run(any_kit, client, tmp_path, saves_step_0):
    def fit(lr, *hooks):
        hooks += (hook := mlflow_hook(client), *[RollbackHook(spike_factor=None)] * saves_step_0)
        with suppress(Crash):
            dot_trainer(any_kit, *hooks, lr=lr, work_dir=tmp_path).fit(ones(4), max_epochs=1)
        return hook.run_id

    first, second = fit(1000, crash_after(3)), fit(0.25)
    assert [client.get_run(it).info.status for it in (first, second)] == ["FAILED", "FINISHED"]
    losses = client.get_metric_history(second, "train/loss")
    assert sorted((it.step, it.value) for it in losses) == [
        (1, 0),
        (2, -0.25),
        (3, -0.5),
        (4, -0.75),
    ]
    shutil.rmtree(tmp_path / "checkpoints")
    assert fit(0.25) not in (first, second)


def test_steps_that_are_trained_again_with_another_rate_are_marked(any_kit, client, tmp_path):
    for lr, more in ((1000, [crash_after(5)]), (0.25, [])):
        hooks = hook, *_ = mlflow_hook(client), CheckpointHook(3), *more
        with suppress(Crash):
            dot_trainer(any_kit, *hooks, lr=lr, work_dir=tmp_path).fit(ones(6), max_epochs=1)
    assert client.get_run(hook.run_id).data.tags["rolled_back_steps"] == "4-5"


def test_mlflow_follows_set_experiment(any_kit, client, monkeypatch):
    import mlflow

    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=client.tracking_uri):
        chosen = mlflow.set_experiment("/Users/me/chosen")
        dot_trainer(any_kit, hook := MlflowHook()).fit(ones(1), max_epochs=1)
    assert client.get_run(hook.run_id).info.experiment_id == chosen.experiment_id


def test_no_secret_reaches_a_tracker(any_kit, tmp_path):
    given = {"hf_token": "s3cret", "db": "mysql://me:s3cret@host/x", "max_tokens": 77}
    hooks = [
        MlflowHook(params={"api_key": "s3cret"}, tags={"password": "s3cret"}),
        WandbHook(config={"wandb_key": "s3cret"}, options=QUIET_WANDB),
        TensorboardLogHook(),
    ]
    dot_trainer(any_kit, *hooks, work_dir=tmp_path, config=given).fit(ones(1), max_epochs=1)
    files = contents_of(tmp_path)
    assert {"mlflow.db", "wandb", "tensorboard"} <= {
        name.partition("/")[0] for name, it in files.items() if b"max_tokens" in it
    }
    assert [name for name, it in files.items() if b"s3cret" in it] == []


def test_mlflow_continues_a_second_fit_without_a_work_dir(any_kit, client):
    hook = mlflow_hook(client)
    trainer = dot_trainer(any_kit, hook)
    for epochs in (1, 2):
        trainer.fit(ones(2), max_epochs=epochs)
    assert steps_in(client, hook) == [1, 2, 3, 4]


def test_mlflow_takes_odd_names_and_leaves_the_random_state(any_kit, client):
    hook = mlflow_hook(client, experiment="odd", params={"lr[0]": 0.1}, tags={"by": "me"})
    logs = On(after_train_iter=lambda trainer: trainer.log({**ODD, "nan": math.nan}))
    before = random.getstate(), np.random.get_state()[1].tolist()
    dot_trainer(any_kit, hook, logs).fit(ones(1), max_epochs=1)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    run = client.get_run(hook.run_id)
    assert set(ODD.values()) < set(run.data.metrics.values())
    assert run.data.metrics["acc_1"] == 3 and math.isnan(run.data.metrics["nan"])
    assert (list(run.data.params.values()), run.data.tags["by"]) == (["0.1"], "me")
    assert client.get_experiment(run.info.experiment_id).name == "odd"


@given(st.text("./a@ \n", max_size=8) | st.text())
@example("..a")
@example("a/../b/./")
def test_mlflow_accepts_every_name(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(MlflowHook()._acceptable(name), 0.0, 0, 0)


def test_mlflow_notes_the_steps_from_before_a_rollback(any_kit, client, tmp_path):
    hook = mlflow_hook(client)
    trainer = dot_trainer(any_kit, hook, RollbackHook(), CheckpointHook(3), work_dir=tmp_path)
    trainer.fit(ones(5) + rows(math.nan) + ones(2), max_epochs=1)
    assert steps_in(client, hook) == [1, 2, 3, 4, 5, 6, 7]
    assert client.get_run(hook.run_id).data.tags["rolled_back_steps"] == "4-5"


def test_an_outage_neither_ends_the_run_nor_loses_rows(any_kit, client):
    hook = mlflow_hook(client)
    down = at_step(2, lambda _: client.delete_run(hook.run_id))
    noticed = at_step(4, lambda _: hook._courier.catch_up(60, tries_again=False))
    up = at_step(6, lambda _: client.restore_run(hook.run_id))
    with pytest.warns(HookcoreWarning, match="cannot send") as caught:
        dot_trainer(any_kit, hook, down, noticed, up).fit(ones(6), max_epochs=1)
    assert [it.category for it in caught].count(HookcoreWarning) == 1
    assert steps_in(client, hook) == [1, 2, 3, 4, 5, 6]


def test_a_deleted_run_is_replaced_and_a_damaged_record_named(any_kit, client, tmp_path):
    hook = mlflow_hook(client)
    trainer = dot_trainer(any_kit, hook, work_dir=tmp_path)
    trainer.fit(ones(2), max_epochs=1)
    client.delete_run(hook.run_id)
    with pytest.warns(HookcoreWarning, match="no longer has the run"):
        trainer.fit(ones(2), max_epochs=2)
    assert steps_in(client, hook) == [2, 3, 4]
    (tmp_path / "MlflowHook.json").write_text("[")
    with pytest.raises(ConfigError, match="Remove it to start a new tracked run"):
        trainer.fit(ones(2), max_epochs=3)


def test_wandb_adds_to_a_step_and_takes_odd_names(any_kit, tmp_path):
    def fit(*hooks):
        hook = WandbHook(1, project="odd", config={"width": 8}, options=QUIET_WANDB)
        logs = On(after_train_iter=lambda trainer: trainer.log(ODD))
        trainer = dot_trainer(any_kit, hook, logs, CheckpointHook(1), *hooks, work_dir=tmp_path)
        trainer.fit(ones(2), ones(1), max_epochs=2)

    before = random.getstate()
    with pytest.raises(Crash):  # before the evaluation of step 2
        fit(On(after_train_epoch=crash))
    fit()
    assert random.getstate() == before
    points, records = wandb_points(tmp_path), wandb_records(tmp_path)
    assert points("acc@1") == [(1, 1), (2, 1), (3, 1), (4, 1)]
    assert [step for step, _ in points("val/loss")] == [2, 4]
    row = next(it.history for it in records if it.HasField("history"))
    assert set(ODD.values()) < {json.loads(it.value_json) for it in row.item}
    assert sorted(it.exit.exit_code for it in records if it.HasField("exit")) == [0, 1]
    run = next(it.run for it in records if it.HasField("run"))
    assert (run.project, run.display_name) == ("odd", tmp_path.name)
    assert {it.key: it.value_json for it in run.config.update}["width"] == "8"


@pytest.mark.parametrize("surviving", [1, 3])
def test_wandb_is_sent_again_what_a_kill_lost(any_kit, tmp_path, surviving):
    def fit(*hooks):
        hook = WandbHook(1, options=QUIET_WANDB)
        saves = at_step(1, lambda it: it.request_checkpoint())
        dot_trainer(any_kit, hook, saves, *hooks, work_dir=tmp_path).fit(ones(5), max_epochs=1)

    with pytest.raises(Crash):
        fit(crash_after(surviving))
    # What a kill at step 4 leaves: W&B has written only a part of what it was sent.
    record = json.loads((tmp_path / "WandbHook.json").read_text())
    record.update({"last steps": {"train/loss": 4}, "held when opened": -1})
    (tmp_path / "WandbHook.json").write_text(json.dumps(record))
    fit()
    assert [step for step, _ in wandb_points(tmp_path)("train/loss")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", [MlflowHook, WandbHook])
def test_without_a_place_nothing_is_written(any_kit, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="nowhere to write"):
        dot_trainer(any_kit, kind()).fit(ones(1), max_epochs=1)
    assert not list(tmp_path.iterdir())


def test_bad_options_are_refused():
    with pytest.raises(ConfigError, match="remove 'id'"):
        WandbHook(options={"id": "mine"})
    with pytest.raises(ConfigError, match="'offline'"):
        WandbHook(mode="ofline")
    with pytest.raises(ConfigError, match="params must be a dict"):
        MlflowHook(params=["lr"])


def test_the_config_reaches_each_tracker(any_kit, client, tmp_path):
    def fit(lr, epochs):
        wandb = WandbHook(1, config={"own": 1}, options=QUIET_WANDB)
        hooks = mlflow_hook(client, params={"own": 1}), wandb, TensorboardLogHook()
        trainer = dot_trainer(any_kit, *hooks, work_dir=tmp_path, config={"sgd": {"lr": lr}})
        trainer.fit(ones(1), max_epochs=epochs, resume="latest")
        return client.get_run(hooks[0].run_id).data

    assert fit(0.1, 1).params == {"sgd.lr": "0.1", "own": "1"}
    [run] = [it.run for it in wandb_records(tmp_path) if it.HasField("run")]
    sent = {it.key: json.loads(it.value_json) for it in run.config.update}
    assert (sent["sgd"], sent["own"]) == ({"lr": 0.1}, 1)
    [event] = tensorboard_reader(tmp_path / "tensorboard").Tensors("config")
    assert b"0.1" in event.tensor_proto.string_val[0]
    with pytest.warns(HookcoreWarning, match=r"sgd\.lr was"):
        assert fit(0.2, 2).tags["now sgd.lr"] == "0.2"


def test_a_tracker_that_hangs_holds_up_no_step(any_kit, client, tmp_path):
    release, hook = threading.Event(), mlflow_hook(client)
    send = hook._send
    hook._send = lambda *it: (release.wait(60), send(*it))
    waiting = On(after_run=lambda _: (steps_in(client, hook), release.set())[0])
    dot_trainer(any_kit, hook, waiting, work_dir=tmp_path).fit(ones(2), max_epochs=3)
    assert (waiting.seen, steps_in(client, hook)) == ([[]], [1, 2, 3, 4, 5, 6])


def test_a_clients_pauses_leave_the_global_generator_alone(any_kit, client):
    from urllib3.util import retry

    hook, before = mlflow_hook(client), random.getstate()
    hook._send = lambda *_: retry.random.random()  # as its retries do
    dot_trainer(any_kit, hook).fit(ones(2), max_epochs=1)
    assert random.getstate() == before


def test_wandb_logs_to_the_run_of_a_sweep(any_kit, tmp_path, monkeypatch):
    import wandb

    wandb.teardown()
    monkeypatch.setenv("WANDB_RUN_ID", "abcd1234")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    hook = WandbHook(1, options=QUIET_WANDB)
    with wandb.init(dir=tmp_path, **QUIET_WANDB) as run:
        dot_trainer(any_kit, hook, work_dir=tmp_path).fit(ones(2), max_epochs=1)
        run.log({"step": 3, "afterwards": 1})
    wandb.teardown()
    points = wandb_points(tmp_path)
    assert (hook.run_id, len(points("train/loss")), points("afterwards")) == (
        "abcd1234",
        2,
        [(3, 1)],
    )
