"""What the bridges assume about their hosts' private parts, each shown on the host alone."""

import inspect

import lightning.pytorch as pl
import pytest
import torch

from hookcore import UnsupportedError
from hookcore.backends.torch.lightning import _private as lightning
from hookcore.backends.torch.transformers import _private as transformers


def spy(place, calls, label):
    owner, name = place
    original = getattr(owner, name)
    setattr(owner, name, lambda *it, **more: (calls.append(label), original(*it, **more))[1])


def test_lightnings_loops(jobs, tmp_path):
    calls, seen, logged, steps = [], [], [], []

    class Spy(pl.Callback):
        def on_fit_start(self, host, module):
            for name in ("all_epochs", "batch_step", "after_batch", "after_epoch", "validation"):
                spy(getattr(lightning, name)(host), calls, name)
            spy(lightning.before_step(host), steps, "step")
            spy(lightning.logging_in(host, training=True), calls, "log")
            assert callable(getattr(*lightning.skipped_validation(host)))
            assert [getattr(*it) for it in lightning.minimums(host)] == [1, None]

        def on_train_batch_end(self, host, *_):
            progress = lightning.batch_progress(host)
            facts = lightning.is_accumulating(host), lightning.is_validation_due(host)
            seen.append((*facts, progress.current.ready, lightning.position(host)))

        def on_validation_end(self, host, module):
            [it] = lightning.all_logged(lightning.logging_in(host, training=False)[0])
            total, weight = it.totals()
            logged.append(
                (it.name, it.loader, weight, abs(total / weight - it.over_epoch()) < 1e-6)
            )

        def on_train_end(self, host, module):
            assert lightning.has_ended_epochs(host, 1)
            assert lightning.val_data(host) is job.val
            assert not lightning.validates_by_the_clock(host)
            lightning.validate(host)

    options = {"epochs": 1, "min_epochs": 1, "accumulate": 4, "num_sanity_val_steps": 0}
    job = jobs.LightningJob(tmp_path, None, callbacks=[Spy()], **options)
    job.fit()
    batch = ["batch_step", "log", "after_batch"]
    assert calls == ["all_epochs", *batch * 6, "validation", "after_epoch", "validation"]
    assert seen[2:] == [
        (True, False, 3, (0, 3)),
        (False, False, 4, (0, 4)),
        (True, False, 5, (0, 5)),
        (False, True, 6, (1, 0)),
    ]
    assert steps == ["step"] * 2
    assert logged == [("val_loss", None, 7, True)] * 2


def test_lightning_goes_on_where_it_is_put(jobs, tmp_path):
    seen = []

    class Jump(pl.Callback):
        def on_fit_start(self, host, module):
            lightning.load_train_data(host)
            lightning.reopen_epoch(host, 1)
            assert (host.num_training_batches, host.current_epoch) == (6, 1)

        def on_train_start(self, host, module):
            lightning.go_to(host, 1, 4)

        def on_train_batch_end(self, host, module, outputs, batch, index):
            seen.append((host.current_epoch, index))
            host.fit_loop.restarting = True
            lightning.end_restart(host)
            assert not host.fit_loop.restarting
            host.fit_loop.restarting = False

    jobs.LightningJob(tmp_path, None, callbacks=[Jump()]).fit()
    assert seen == [(1, 4), (1, 5)]


def test_lightning_takes_an_idle_turn_after_a_jump_to_a_validation(jobs, tmp_path):
    idle = []

    class Jump(pl.Callback):
        def on_train_start(self, host, module):
            lightning.go_to(host, 1, 4)
            setattr(
                *lightning.after_batch(host), lambda _: idle.append(lightning.drop_idle_turn(host))
            )

    jobs.LightningJob(tmp_path, None, callbacks=[Jump()], val_check_interval=2).fit()
    assert idle == [True, False, False]


def test_only_a_fused_optimizer_unscales_by_itself():
    made = [torch.optim.AdamW([torch.zeros(1)], fused=it) for it in (True, False)]
    assert list(map(lightning.scales_by_itself, made)) == [True, False]


def test_a_host_that_lacks_a_private_name_is_refused_at_once(jobs, tmp_path, monkeypatch):
    run = jobs.LightningJob(tmp_path, [])
    del run.host.fit_loop._restart_stage
    with pytest.raises(UnsupportedError, match=r"fit_loop._restart_stage, which .* Lightning 2"):
        run.fit()
    monkeypatch.delattr("transformers.Trainer._load_rng_state")
    with pytest.raises(UnsupportedError, match=r"_load_rng_state, which .* transformers"):
        jobs.TransformersJob(tmp_path, [])


def test_transformers_loop(jobs, tmp_path):
    job, calls = jobs.TransformersJob(tmp_path, None, epochs=1, accumulate=3), []
    host = job.host
    assert (
        "resume_from_checkpoint" in inspect.signature(getattr(host, transformers.TRAIN)).parameters
    )
    for name in ("TRAIN", "ACT", "SAVE", "LOAD_RNG_STATE"):
        spy((host, getattr(transformers, name)), calls, name)
    job.fit()
    assert calls == ["TRAIN", "ACT", "ACT", "ACT"]
    host.control.should_save = True
    transformers.act(host, getattr(host, transformers.ACT), {})
    assert job.checkpoints() == {2: transformers.checkpoint_folder(host, None)}
    job.fit(job.checkpoints()[2])
    assert calls[4:7] == ["ACT", "SAVE", "TRAIN"]
    draw = torch.rand(1)
    getattr(host, transformers.LOAD_RNG_STATE)(job.checkpoints()[2])
    assert torch.rand(1) == draw
    batch = {"labels": torch.tensor([[1, -100, 2]])}
    host.model_accepts_loss_kwargs, host._loss_shifts_labels = True, False
    assert transformers.items_in(host, [batch, batch]) == 4


@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_lightnings_loaders(jobs, tmp_path):
    run = jobs.LightningJob(tmp_path, None, val={"a": jobs.VAL, "b": jobs.VAL}, epochs=1).fit()
    assert lightning.loaders_of(run.host, "val") == (list(run.val.values()), False)
    assert callable(getattr(*lightning.loading(run.host)))
    shuffled = torch.utils.data.DataLoader(range(9), 9, shuffle=True)
    assert next(iter(lightning.in_order(run.host, shuffled))).tolist() == [*range(9)]
