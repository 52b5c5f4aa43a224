"""modelscope's stock hooks, with their imports changed, and the dialect's of the same names."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from hookcore import ConfigError, HookcoreWarning, UnsupportedError
from hookcore.compat import modelscope, provide
from hookcore.conformance._fixtures import On

SYSTEM = "modelscope"
pytestmark = [
    pytest.mark.xdist_group("stock"),
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler"),
]


def loading(**train):
    return partial(modelscope.load_hooks, {"task": "dot", "train": train})


def test_checkpoints(stock, train, names, tmp_path):
    config = provide(cfg={"task": "dot", "train": {"checkpoint": {"period": {"hub_token": "x"}}}})
    run = train(stock.CheckpointHook(interval=2, max_checkpoint_num=2), config, epochs=5)
    wanted = [f"epoch_{it}{kind}.pth" for it in (4, 5) for kind in ("", "_trainer_state")]
    assert names(tmp_path, "*.pth") == wanted
    output = tmp_path / "output"
    assert names(output, "*") == ["configuration.json", "eval_result.txt", "pytorch_model.bin"]
    written = json.loads((output / "configuration.json").read_text())
    assert written["pipeline"] == {"type": "dot"} and "hub_token" not in str(written)
    for path, w in {"epoch_4": -1.6, "output": -2}.items():
        run.trainer.load_weights(tmp_path / path)
        assert run.model.w.item() == pytest.approx(w)


def test_no_upload(stock, train):
    with pytest.raises(UnsupportedError, match="hub"):
        train(stock.CheckpointHook(interval=1, push_to_hub=True), provide(input_model_id="a/b"))


def test_the_best_is_saved_and_restored(stock, train, names, tmp_path):
    best = stock.BestCkptSaverHook("loss", rule="max", save_file_name="top.pth", restore_best=True)
    run = train(best, stock.EvaluationHook(), epochs=3)
    assert names(tmp_path, "*.pth") == ["top.pth", "top_trainer_state.pth"]
    assert run.w == -0.4
    assert run.trainer.history["val/loss"] == pytest.approx([-0.4, -0.8, -1.2])


@pytest.mark.parametrize(
    ("strategy", "name", "left"),
    [("by_epoch", "epoch_1", 8), ("by_step", "iter_6", 6), ("by_step", "iter_4", 8)],
)
def test_a_loaded_run_equals_the_unbroken_one(stock, train, tmp_path, strategy, name, left):
    options = {"scheduler": "halving", "momentum": 0.9, "values": (1, 2, 3, 4), "epochs": 3}
    whole = train(stock.CheckpointHook(strategy, 1), stock.LrSchedulerHook(), **options)
    hooks = stock.LoadCheckpointHook(str(tmp_path / name)), stock.LrSchedulerHook()
    loaded = train(*hooks, work_dir=tmp_path / "second", **options)
    assert loaded.rates == ([0.1] * 4 + [0.05] * 4 + [0.025] * 4)[-left:]
    assert (loaded.model.w.item(), loaded.trainer.step) == (whole.model.w.item(), 12)


def test_rates(stock, train):
    assert train(stock.LrSchedulerHook(), scheduler="halving", values=[1], epochs=3).rates == [
        0.1,
        0.05,
        0.025,
    ]


def test_warm_up(stock, train):
    hook = stock.LrSchedulerHook("by_step", {"type": "LinearWarmup", "warmup_iters": 4})
    run = train(hook, scheduler=lambda it: StepLR(it, 2, 0.5), steps=6)
    assert run.rates == [0.01, 0.0325, 0.0275, 0.0775, 0.05, 0.05]


def test_a_scheduler_is_not_stepped_twice(stock, train):
    with pytest.raises(ConfigError, match=r'both step the scheduler.*by="manual"'):
        train(stock.LrSchedulerHook(), scheduler="halving", by="epoch")


def test_plateau(stock, train):
    run = train(
        stock.PlateauLrSchedulerHook("loss"),
        stock.LrSchedulerHook(),
        stock.EvaluationHook(),
        scheduler=lambda it: ReduceLROnPlateau(it, "max", 0.5, patience=1),
        values=[1],
        epochs=6,
    )
    assert run.rates == [0.1] * 3 + [0.05] * 2 + [0.025]


def test_the_update(stock, train):
    hook = stock.OptimizerHook(cumulative_iters=2, grad_clip={"max_norm": 3})
    run = train(hook, own_update=True, values=(1, 3, 4, 6), epochs=1)
    assert (run.w, run.trainer.step) == (-0.1 * (2 + 3), 4)


@pytest.mark.parametrize("count", [1, 2])
def test_the_update_when_the_trainer_makes_it(stock, train, count):
    run = partial(train, stock.OptimizerHook(count), values=(1, 3), epochs=1)
    if stock is modelscope:
        assert run().w == -0.4 / count
    else:
        with pytest.raises(ConfigError, match="forward_only"):
            run()


def test_evaluation_and_early_stop(stock, train):
    hooks = stock.EvaluationHook(4, by_epoch=False), stock.EarlyStopHook("loss", patience=2)
    run = train(*hooks, epochs=9)
    assert run.trainer.history["val/loss"] == pytest.approx([-0.4, -0.8, -1.2])


def test_text_log(stock, train, tmp_path):
    hooks = stock.TextLoggerHook(interval=2), stock.IterTimerHook(), stock.EvaluationHook()
    train(*hooks, epochs=1)
    [path] = tmp_path.glob("*.log.json")
    rows = list(map(json.loads, path.read_text().splitlines()))
    assert [(it["iter"], it["loss"], it["lr"]) for it in rows[:2]] == [
        (2, -0.05, 0.1),
        (4, -0.25, 0.1),
    ]
    assert rows[0]["iter_time"] >= 0 and rows[-1]["evaluation/loss"] == -0.4


def test_tensorboard(stock, train, scalars, tmp_path):
    class Drawing(modelscope.Hook):
        def after_train_iter(self, trainer):
            trainer.visualization_buffer.output["own"] = {"images": [np.zeros((2, 2, 3), "u1")]}

    train(stock.TensorboardHook(interval=2), Drawing(), epochs=1, val=None)
    folder = tmp_path / "tensorboard_output"
    assert scalars(folder, "loss", "train/loss") == [-0.05, -0.25]
    assert any(b"own/image_0" in it.read_bytes() for it in folder.iterdir())


# Configurations


def test_registered_copies_replace_the_stock_hooks(theirs, train, monkeypatch):
    monkeypatch.setattr(modelscope.HOOKS, "classes", theirs("modelscope").registered)
    load = loading(
        hooks=[{"type": "EvaluationHook"}],
        lr_scheduler_hook={"type": "PlateauLrSchedulerHook", "metric_key": "loss"},
    )
    plateau = partial(ReduceLROnPlateau, mode="max", factor=0.5, patience=0)
    assert train(load=load, scheduler=plateau, values=[1], epochs=3).rates == [0.1, 0.1, 0.05]


def test_a_hook_of_ones_own_steps_the_scheduler(train, monkeypatch):
    class Stepping(modelscope.Hook):
        def after_train_epoch(self, trainer):
            assert trainer.cfg.task == trainer.cfg["task"] == "dot"
            trainer.lr_scheduler.step()

    monkeypatch.setattr(modelscope.HOOKS, "classes", {"Stepping": Stepping})
    load = loading(
        lr_scheduler_hook={"type": "Stepping"}, lr_scheduler={"options": {"by_epoch": 1}}
    )
    assert train(load=load, scheduler="halving", values=[1], epochs=3).rates == [0.1, 0.05, 0.025]


def test_the_best_has_its_name_and_an_unknown_option_warns(train, tmp_path):
    entry = {"type": "BestCkptSaverHook", "metric_key": "loss", "save_file_name": "best_model.pth"}
    with pytest.warns(HookcoreWarning, match="save_optimizer"):
        run = train(load=loading(hooks=[entry | {"save_optimizer": False, "restore_best": True}]))
    assert run.w == torch.load(tmp_path / "best_model.pth")["w"].item() and run.w == -0.4


def test_a_checkpoint_is_saved_each_epoch_by_default(train):
    run = train(load=loading(hooks=[{"type": "CheckpointHook"}]), epochs=3)
    assert run.trainer.checkpoint_steps() == [4, 8, 12]


@pytest.mark.parametrize("stage", ["after_train_epoch", "after_train_iter"])
def test_patience_counts_epochs(train, stage):
    again = type("Again", (modelscope.Hook,), {stage: lambda self, trainer: trainer.evaluate()})
    stop = {"type": "EarlyStopHook", "metric_key": "loss", "patience": 4}
    load = loading(hooks=[{"type": "EvaluationHook"}, stop])
    assert train(again(), load=load, epochs=9, val=[torch.zeros(1)]).trainer.finished_epochs == 5


def test_a_metric_that_is_not_finite_stops_the_run(train):
    spoil = On(after_val_epoch=lambda it: it.log({"val/f1": float("nan")}))
    load = loading(hooks=[{"type": "EarlyStopHook", "metric_key": "f1"}])
    assert train(spoil, load=load, epochs=9).trainer.finished_epochs == 1


@pytest.mark.parametrize(
    ("warmup", "rates"),
    [
        (None, [0.1, 0.025, 0.00625, 0.0015625]),
        ({"type": "LinearWarmup", "warmup_iters": 4}, [0.01, 0.025 * 0.55, 0.00625, 0.0015625]),
    ],
)
def test_a_schedule_by_step_counts_batches(train, warmup, rates):
    load = loading(
        optimizer={"options": {"cumulative_iters": 2}},
        lr_scheduler={"options": {"by_epoch": False, "warmup": warmup}},
    )
    assert train(load=load, scheduler="halving").rates == rates


# Writes


@pytest.mark.parametrize("own_update", [False, True])
def test_a_changed_loss_counts_or_is_refused(train, own_update):
    class Muting(modelscope.Hook):
        PRIORITY = modelscope.Priority.HIGH

        def after_train_iter(self, trainer):
            trainer.train_outputs["loss"] = trainer.train_outputs["loss"] * 0

    if own_update:
        assert train(Muting(), modelscope.OptimizerHook(), own_update=True).w == 0
    else:
        with pytest.raises(ConfigError, match=r"Muting changes the loss.*forward_only"):
            train(Muting())


@pytest.mark.parametrize(
    "write",
    [
        lambda it: setattr(it, "evaluate", print),
        lambda it: setattr(it, "_metric_values", {}),
        lambda it: setattr(it, "_epoch", 3),
        lambda it: it.hooks.append(modelscope.Hook()),
    ],
)
def test_a_write_that_would_be_lost_is_refused(train, write):
    with pytest.raises(ConfigError, match="hookcore"):
        train(type("Mine", (modelscope.Hook,), {"after_iter": lambda self, it: write(it)})())


def test_a_loss_that_nobody_uses_is_refused(train):
    with pytest.raises(ConfigError, match="No hook has called backward"):
        train(own_update=True)


def test_an_entry_with_an_option_that_only_its_class_has_runs_as_that_class(train, names, tmp_path):
    period = {"save_dir": str(tmp_path / "own"), "interval": 3}
    best = {"metric_key": "loss", "rule": "max", "save_dir": str(tmp_path / "best")}
    hooks = [
        {"type": "EvaluationHook", "start_idx": 2},
        {"type": "EarlyStopHook", "metric_key": "loss", "rule": "max", "patience": 2},
    ]
    logging = {"interval": 4, "out_dir": str(tmp_path / "text")}
    load = loading(hooks=hooks, logging=logging, checkpoint={"period": period, "best": best})
    run = train(load=load, epochs=9)
    assert run.trainer.history["val/loss"] == pytest.approx([-0.8, -1.2, -1.6])
    assert names(tmp_path / "own", "*.pth") == ["epoch_3.pth", "epoch_3_trainer_state.pth"]
    assert names(tmp_path / "best", "*.pth")[0].startswith("best_epoch2_loss")
    assert len(names(tmp_path / "text", "*.log.json")) == 1

    hooks = [{"type": "LoadCheckpointHook", "checkpoint_file": str(tmp_path / "own/epoch_3")}]
    hooks[0]["load_all_state"] = False
    assert train(load=loading(hooks=hooks), epochs=1, work_dir=tmp_path / "next").w == -1.6


def test_a_best_checkpoint_in_its_own_folder_follows_our_evaluation(train, names, tmp_path):
    best = {"metric_key": "loss", "rule": "max", "save_dir": str(tmp_path / "best")}
    train(load=loading(hooks=[{"type": "EvaluationHook"}], checkpoint={"best": best}), epochs=3)
    assert names(tmp_path / "best", "*.pth")[0].startswith("best_epoch1_loss")
    train(
        load=loading(checkpoint={"best": best | {"save_dir": str(tmp_path / "b")}}),
        epochs=3,
        work_dir=tmp_path / "x",
    )
    assert names(tmp_path / "b", "*.pth")[0].startswith("best_epoch1_loss")
