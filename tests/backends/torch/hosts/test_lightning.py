import csv
import time

import fsspec
import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader

from hookcore import ConfigError, HookcoreWarning, UnsupportedError
from hookcore.backends.torch.lightning import HookCallback
from hookcore.conformance._expect import close, equal
from hookcore.conformance._fixtures import On, Stream, at_step, logged_rows
from hookcore.hooks import CheckpointHook, EarlyStopHook, LrHook, ModelEmaHook, ValLossHook

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)


@pytest.fixture
def make(jobs, tmp_path):
    return lambda hooks=None, name="a", **more: jobs.LightningJob(tmp_path / name, hooks, **more)


def test_pytorch_lightning_is_served_too(make):
    def run(name, resume=None):
        hooks = [ModelEmaHook(0.5), On(before_update=lambda it: it.grad_norm())]
        options = {"package": pytorch_lightning, "dropout": 0.3, "shuffle": True, "save_every": 4}
        return make(hooks, name, **options).fit(resume)

    unbroken = run("a")
    resumed = run("b", unbroken.checkpoints()[8])
    assert resumed.trainer.resume_step == 8
    equal(*([it.weights(), dict(it.trainer.history)] for it in (resumed, unbroken)))


def test_wrapping_changes_neither_order_nor_draws(make):
    options = {"dropout": 0.3, "shuffle": True}
    equal(make([], **options).fit().weights(), make(**options).fit().weights())


@pytest.mark.parametrize("val_check_interval", [1.0, 2])
def test_a_run_that_was_stopped_in_an_epoch_goes_on_exactly(make, val_check_interval):
    options = {"dropout": 0.3, "shuffle": True, "val_check_interval": val_check_interval}
    wanted = make([], **options).fit().weights()
    stopped = make([], "b", max_steps=9, save_every="epoch", **options).fit()
    equal(make([], "c", **options).fit(stopped.checkpoints()[9]).weights(), wanted)


def test_a_second_fit_goes_on(make):
    steps = On(after_train_iter=lambda it: (it.epoch, it.step))
    run = make([steps], epochs=1).fit()
    run.module.configure_optimizers = lambda: torch.optim.SGD(run.net.parameters(), 0.1)
    run.host.fit_loop.max_epochs = 2
    assert run.fit().trainer.history.steps["val/loss"] == [6, 12]
    assert steps.seen == [(at // 6, at + 1) for at in range(12)]


def test_the_sanity_check_is_no_evaluation(make):
    passes = On(before_val_epoch=lambda it: it.step)
    make([passes], num_sanity_val_steps=2).fit()
    assert passes.seen == [6, 12]


def test_a_stop_is_not_put_off_by_min_epochs(make):
    run = make([at_step(2, lambda it: it.request_stop())], min_epochs=2).fit()
    assert (run.host.global_step, run.host.min_epochs) == (2, 2)


def test_lightnings_own_early_stopping_ends_the_run(make):
    stopper = pl.callbacks.EarlyStopping("val_loss", mode="max", patience=1)
    run = make([On(after_run=lambda it: it.step)], epochs=9, callbacks=[stopper]).fit()
    assert run.trainer.hooks[0].seen == [run.host.global_step] < [54]
    assert len(run.trainer.history["val/loss"]) == run.host.current_epoch


def test_metrics_go_both_ways(make, tmp_path):
    sizes = On(after_train_iter=lambda it: it.outputs["size"].item())
    logs = On(
        before_update=lambda it: it.log({"own": it.step}),
        after_val_epoch=lambda it: it.log({"val/score": -it.step}),
    )
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "best", monitor="val/score", mode="max")
    logger = pl.loggers.CSVLogger(tmp_path / "logs")
    run = make([sizes, logs], logger=logger, log_every_n_steps=4, callbacks=[saver]).fit()
    close(run.trainer.history["train/size"], np.reshape(sizes.seen, (2, 6)).mean(1))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    own = [(int(it["step"]), float(it["own"])) for it in rows if it["own"]]
    assert own == [(step, step) for step in range(12)]
    close([float(it["val_loss"]) for it in rows if it["val_loss"]], run.trainer.history["val/loss"])
    assert saver.best_model_score == -6


def test_metric_objects_are_whole_and_a_hooks_own_data_stays_out_of_them(jobs):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.kept = jobs.Net(), []
            self.seen, self.counted = torchmetrics.SumMetric(), torchmetrics.SumMetric()

        def training_step(self, batch):
            self.seen.update(len(batch["x"]))
            self.log("train_seen", self.seen, on_step=False, on_epoch=True)
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.counted.update(len(batch["x"]))
            self.kept.append(batch)
            self.log_dict({"val_counted": self.counted, "val_loss": self.net(**batch)["loss"]})

        def on_validation_epoch_end(self):
            self.log("val_batches", float(len(self.kept)))
            self.kept.clear()

        def configure_optimizers(self):
            return jobs.optimizer_for(self.net)

    callback = HookCallback([ValLossHook(list(DataLoader(jobs.TRAIN, 5)), every=2)])
    host = pl.Trainer(max_epochs=2, callbacks=[callback], **QUIET)
    host.fit(Module(), DataLoader(jobs.TRAIN, 4), DataLoader(jobs.VAL, 4))
    found = [callback.trainer.history[it] for it in ("train/seen", "val/counted", "val/batches")]
    assert found == [[24, 24], [7, 7], [2, 2]]


@pytest.mark.parametrize("kind", ["adamw", "fused"])
def test_gradients_are_unscaled_in_fp16_and_an_overflow_is_no_update(make, kind):
    def run(hooks, scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        return make(hooks, kind=kind, epochs=1, plugins=[plugin]).fit()

    plain, scaled = (On(before_update=lambda it: it.grad_norm()) for _ in range(2))
    make([plain], kind=kind, epochs=1).fit()
    equal(run([scaled], 1024.0).weights(), run(None, 1024.0).weights())
    close(scaled.seen, plain.seen, tolerance=0.02)
    trainer = run([], 2.0**21).trainer
    assert trainer.step - trainer.updates == 21 - np.log2(trainer.loss_scale) > 0

    def overflow(it):
        it.batch = {**it.batch, "labels": it.batch["labels"] * np.inf}

    trainer = run([at_step(2, overflow, "before_train_iter")], 1024.0).trainer
    assert (trainer.step, trainer.updates, trainer.precision) == (6, 5, "fp16")


def test_validate_test_and_predict(make):
    seen = On(after_epoch=lambda it: (it.task, it.mode, it.eval_name), teardown=lambda it: "end")
    predicted = On(after_predict_iter=lambda it: it.outputs)
    run = make([seen, predicted])
    loss, predictions = run.evaluate(), run.predict()
    run.host.test(run.module, run.val, verbose=False)
    passes = [
        ("evaluate", "val", "val"),
        ("predict", "predict", "val"),
        ("evaluate", "val", "test"),
    ]
    assert (seen.seen[::2], seen.seen[1::2]) == (passes, ["end"] * 3)
    close(run.trainer.metrics.latest("test/loss"), loss)
    assert torch.cat(predicted.seen).equal(torch.cat(predictions))


def test_a_checkpoint_is_validated_with_its_own_average(make):
    run = make([ModelEmaHook(0.9)], save_every="epoch").fit()
    [found] = run.host.validate(run.module, run.val, run.checkpoints()[6], verbose=False)
    close(found["val_loss"], run.trainer.history["val/loss"][0])


def test_manual_optimization_has_factors_but_no_before_update():
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.a, self.b = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))

        def training_step(self, batch):
            for optimizer, weight in zip(self.optimizers(), (self.a, self.b), strict=True):
                optimizer.zero_grad()
                self.manual_backward(weight * 1)
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([self.a], 1.0), torch.optim.SGD([self.b], 2.0)]

    def fit(hook):
        module, callback = Module(), HookCallback([hook])
        pl.Trainer(max_epochs=1, callbacks=[callback], **QUIET).fit(module, torch.ones(3, 1))
        return [module.a.item(), module.b.item(), callback.trainer.step]

    assert fit(LrHook(factor=lambda t: 0.5)) == [-1.5, -3, 3]
    with pytest.raises(UnsupportedError, match="automatic_optimization"):
        fit(On(before_update=print))


def test_what_cannot_work_is_refused(make):
    with pytest.raises(UnsupportedError, match="middle of an update"):
        make([], accumulate=2, val_check_interval=3).fit()
    with pytest.raises(UnsupportedError, match="before_checkpoint"):
        make([On(before_checkpoint=print)]).fit()
    with pytest.raises(ConfigError, match="one HookCallback"):
        make([], callbacks=[HookCallback()]).fit()
    with pytest.raises(ConfigError, match="with a length"):
        HookCallback().wrap(Stream([]))
    with pytest.raises(ConfigError, match="val/los"):
        make([EarlyStopHook("val/los", "min")]).fit()


def test_a_checkpoint_from_within_an_update_is_named(make, tmp_path):
    class Saver(pl.Callback):
        def on_train_batch_end(self, host, module, outputs, batch, index):
            if index == 2:
                host.save_checkpoint(tmp_path / "torn.ckpt")

    make([], accumulate=2, epochs=1, callbacks=[Saver()]).fit()
    with pytest.warns(HookcoreWarning, match="middle of an update"):
        resumed = make([], accumulate=2, epochs=1).fit(tmp_path / "torn.ckpt")
    assert resumed.trainer.step == resumed.host.global_step == 3


def test_the_host_is_left_as_it_was(make):
    run = make([CheckpointHook(), On(before_update=lambda it: None)]).fit()
    loop = run.host.fit_loop.epoch_loop
    parts = run.host, run.host.strategy, run.host.fit_loop, loop, loop.val_loop, loop._results
    own = [it for part in (*parts, loop.automatic_optimization) for it in vars(part).values()]
    assert [it for it in own if "hookcore" in repr(it) and callable(it)] == []


def test_all_that_the_module_logs_reaches_the_hooks_and_the_log(jobs, tmp_path):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.last = jobs.Net(), torchmetrics.SumMetric()

        def on_train_batch_start(self, batch, index):
            self.log("early", float(index))

        def training_step(self, batch, index):
            self.last(index)
            self.log("train_object", self.last)
            return self.net(**batch)["loss"]

        def on_train_batch_end(self, outputs, batch, index):
            self.log("late", 10.0 * index)

        def on_train_epoch_end(self):
            self.log("train_closing", self.current_epoch + 0.5)

        def configure_optimizers(self):
            return jobs.optimizer_for(self.net)

    stop = EarlyStopHook("train/closing", "min", patience=1)
    callback = HookCallback([stop], work_dir=tmp_path)
    host = pl.Trainer(max_epochs=5, log_every_n_steps=4, callbacks=[callback], **QUIET)
    host.fit(Module(), DataLoader(jobs.TRAIN, 4))
    assert callback.trainer.history["train/early"] == [2.5, 2.5]
    for name, wanted in {
        "train/object": {4: 3, 8: 1, 12: 5},
        "train/late": {4: 30, 8: 10, 12: 50},
        "train/closing": {6: 0.5, 12: 1.5},
    }.items():
        assert {it["step"]: it[name] for it in logged_rows(tmp_path) if name in it} == wanted


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_a_checkpoint_that_is_kept_for_its_score_has_the_weights_that_earned_it(
    make, tmp_path, save_weights_only
):
    options = {"monitor": "val_loss", "mode": "max", "save_weights_only": save_weights_only}
    saver = pl.callbacks.ModelCheckpoint(tmp_path / "best", **options)
    run = make([ModelEmaHook(0.9)], callbacks=[saver]).fit()
    plain = make(name="b")
    plain.module.load_state_dict(torch.load(saver.best_model_path)["state_dict"])
    close(plain.evaluate(), saver.best_model_score.item())
    equal(run.weights(), make(name="c").fit().weights())
    if not save_weights_only:
        resumed = make([ModelEmaHook(0.9)], "d").fit(saver.best_model_path)
        assert resumed.trainer.resume_step == 6
        equal(*([it.weights(), dict(it.trainer.history)] for it in (resumed, run)))


def test_after_checkpoint_comes_when_the_file_is_there(make):
    class Slow(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            time.sleep(0.2)
            super().save_checkpoint(*arguments, **options)

    found = On(after_checkpoint=lambda _, path: path.exists())
    make([found], save_every="epoch", plugins=[pl.plugins.AsyncCheckpointIO(Slow())]).fit()
    assert found.seen == [True, True]


def test_checkpoints_at_a_url_are_named_by_it_and_pruned(make, tmp_path):
    url, named = f"memory://{tmp_path.name}", On(after_checkpoint=lambda _, path: path)
    saver = pl.callbacks.ModelCheckpoint(url, save_top_k=0)
    make([named, CheckpointHook(4, keep=2)], callbacks=[saver], work_dir=tmp_path / "run").fit()
    assert named.seen == [f"{url}/step-{step:08d}.ckpt" for step in (4, 8, 12)]
    assert list(map(fsspec.filesystem("memory").exists, named.seen)) == [False, True, True]


def test_a_loss_scaler_is_not_waited_for(make, monkeypatch):
    scaler, calls = torch.amp.GradScaler("cpu", init_scale=2.0**21), []
    run = make([], epochs=1, plugins=[pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)])
    monkeypatch.setattr(scaler, "get_scale", lambda: calls.append("get_scale"))
    assert (run.fit().trainer.updates < 6, calls) == (True, [])


def test_a_private_name_that_is_gone_is_named_at_once(make):
    run = make([])
    del run.host.fit_loop.epoch_loop._skip_next_val
    with pytest.raises(UnsupportedError, match=r"needs fit_loop.epoch_loop._skip_next_val, which"):
        run.fit()
