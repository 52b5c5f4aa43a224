"""scepter's stock hooks, with their imports changed, and the dialect's of the same names."""

import json
import logging
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hookcore import ConfigError, UnsupportedError
from hookcore.compat import provide, scepter
from hookcore.conformance._fixtures import logged_rows

SYSTEM = "scepter"
pytestmark = [
    pytest.mark.xdist_group("stock"),
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler"),
]


def built(kind, **options):
    return kind(scepter.Config(options), logger=logging.getLogger("hookcore"))


def doing(priority=100, **stages):
    methods = {name: lambda self, solver, do=do: do(solver) for name, do in stages.items()}
    return type("Mine", (scepter.Hook,), {"priority": priority, **methods})()


def loading(*entries, **solver):
    return partial(scepter.load_hooks, {"SOLVER": {"TRAIN_HOOKS": list(entries), **solver}})


def test_probes(stock, train, names, tmp_path):
    def offer(solver):
        image = scepter.ProbeData(torch.zeros(2, 4, 4, 3), True, build_html=True, build_label="a")
        kinds = scepter.ProbeData(["cat"], view_distribute=True)
        probes = {"note": scepter.ProbeData("text"), "image": image, "w": solver.model.w}
        solver.register_probe({**probes, "kinds": kinds, f"only {solver.total_iter}": 1})

    train(built(stock.ProbeDataHook, PROB_INTERVAL=2), doing(after_iter=offer), steps=4)
    assert names(tmp_path / "train_probe", "*") == ["step-0", "step-2"]
    meta = json.loads((tmp_path / "train_probe/step-2/meta.json").read_text())
    assert meta["BaseSolver_note"] == "text"
    assert [it for it in meta if "only" in it] == ["BaseSolver_only 2"]
    assert meta["BaseSolver_distribute"] == {"BaseSolver_kinds": {"cat": 3}}
    assert np.load(meta["BaseSolver_w"]) == pytest.approx([-0.3])
    folder = tmp_path / "train_probe/step-2/BaseSolver_image_step_2"
    files = [str(folder / f"probe_0_{at}_[2_4_4_3].jpg") for at in (0, 1)]
    assert meta["BaseSolver_image"] == {"ori_file": [files], "html": f"{folder}_probe.html"}
    assert len(names(folder, "*.jpg")) == 2


def test_probes_of_evaluations_set_their_interval(stock, train, names, tmp_path):
    hook = built(stock.ProbeDataHook, PROB_INTERVAL=3, SAVE_LAST=True).in_mode("eval")
    train(hook, steps=7, values=(1, 1))
    assert names(tmp_path / "eval_probe", "*") == [f"step-{it}" for it in (2, 3, 6, 7, "last")]


def test_the_update(stock, train):
    hook = built(stock.BackwardHook, ACCUMULATE_STEP=2, GRADIENT_CLIP=3)
    seen = []
    watch = doing(after_iter=lambda it: seen.append((it.backward_step, it.loss)))
    run = train(hook, watch, own_update=True, scheduler="halving", values=(1, 3, 4, 6), steps=4)
    assert run.w == -(0.1 * 2 + 0.05 * 3)
    assert seen == [(False, None), (True, None)] * 2


def test_the_update_when_the_trainer_makes_it(stock, train):
    run = partial(train, built(stock.BackwardHook, ACCUMULATE_STEP=2), values=(1, 3), epochs=1)
    if stock is scepter:
        assert run().w == -0.2
    else:
        with pytest.raises(ConfigError, match="forward_only"):
            run()


def test_checkpoints_by_step_and_their_resume(stock, train, names, tmp_path):
    options = {"steps": 5, "momentum": 0.9, "values": (1, 2, 3), "scheduler": "halving"}

    def hooks():
        return built(stock.CheckpointHook, INTERVAL=2, SAVE_LAST=True), built(stock.BackwardHook)

    whole = train(*hooks(), own_update=True, **options)
    folder = tmp_path / "checkpoints"
    assert names(folder, "ldm*") == [*(f"ldm_step-{it}.pth" for it in (2, 4, 5)), "ldm_step-last"]
    assert (folder / "ldm_step-last").resolve() == folder / "ldm_step-5.pth"
    source = provide(resume_from=str(folder / "ldm_step-4.pth"))
    loaded = train(*hooks(), source, own_update=True, work_dir=tmp_path / "second", **options)
    assert (loaded.model.w.item(), loaded.rates) == (whole.model.w.item(), [0.1 / 16])


def test_checkpoints_by_epoch(stock, train, names, tmp_path):
    run = train(built(stock.CheckpointHook, SAVE_BEST=True, SAVE_BEST_BY="-loss"), val=None)
    assert names(tmp_path, "*.pth") == ["best.pth", "epoch-00001.pth", "epoch-00002.pth"]
    assert (tmp_path / "best.pth").resolve().name == "epoch-00002.pth"
    run.trainer.load_weights(tmp_path / "epoch-00001.pth")
    assert run.model.w.item() == pytest.approx(-0.4)


def test_no_upload(stock, train):
    with pytest.raises(UnsupportedError, match="hub"):
        train(built(stock.CheckpointHook, PUSH_TO_HUB=True), steps=2)


def test_safetensors(stock, train, names, tmp_path):
    train(built(stock.SafetensorsHook, INTERVAL=2), steps=3)
    folder = tmp_path / "safetensors"
    assert names(folder, "*") == ["ldm_step-2.safetensors", "ldm_step-3.safetensors"]
    assert load_file(folder / "ldm_step-2.safetensors")["w"].item() == pytest.approx(-0.2)


def test_moving_average(stock, train):
    model = train.Dot()
    model.use_ema, model.model, model.model_ema = True, train.Dot(), train.Dot()
    model.model.w = model.w
    train(built(stock.ModelEmaHook, BETA=0.5), model=model, steps=2)
    assert model.model_ema.w.item() == pytest.approx(-0.125)


def test_rates(stock, train):
    hook = built(stock.LrHook, WARMUP_FUNC=None)
    assert train(hook, scheduler="halving", values=[1], epochs=3).rates == [0.1, 0.05, 0.025]


@pytest.mark.parametrize(
    ("by_epoch", "rates"),
    [(True, [0.01, 0.01, 0.0175, 0.0175]), (False, [0.01, 0.01375, 0.0175, 0.02125])],
)
def test_warm_up(stock, train, by_epoch, rates):
    options = {"WARMUP_EPOCHS": 2, "WARMUP_START_LR": 0.01, "SET_BY_EPOCH": by_epoch}
    run = partial(train, scheduler="halving", values=[1, 1], work_dir=None)
    assert run(built(stock.LrHook, **options)).rates == rates
    assert run(load=loading({"NAME": "LrHook", **options})).rates == rates


def test_a_registered_copy_replaces_the_stock_hook(theirs, train, monkeypatch):
    monkeypatch.setattr(scepter.HOOKS, "classes", theirs("scepter").registered)
    load = loading({"NAME": "LrHook", "WARMUP_FUNC": None})
    assert train(load=load, scheduler="halving", values=[1], epochs=3).rates == [0.1, 0.05, 0.025]


def test_loggers(stock, train, scalars, tmp_path, caplog):
    hooks = built(stock.LogHook, LOG_INTERVAL=2), built(stock.TensorboardLogHook)
    extra = doing(50, after_iter=lambda it: it.iter_outputs.update(extra=7.0))
    with caplog.at_level(logging.INFO, "hookcore"):
        train(*hooks, extra, epochs=1)
    assert "-0.25" in caplog.text and "extra" in caplog.text
    board = tmp_path / "tensorboard"
    assert scalars(board, "train/iter/loss", "train/loss") == [0, -0.1, -0.2, -0.3]
    assert scalars(board, "train/iter/extra", "train/extra") == [7] * 4


def test_sampler(stock, train):
    told = []

    class Sampler(torch.utils.data.SequentialSampler):
        set_epoch = told.append

    data = torch.utils.data.DataLoader(torch.ones(2), sampler=Sampler(range(2)))
    train(built(stock.DistSamplerHook), data=data, default_hooks=False)
    assert told == [0, 1]


def test_validation_loss(stock, train, tmp_path, monkeypatch):
    batches = [
        {"x": torch.tensor([it + 1.0]), "sample_id": [it], "kind": ["ab"[it]]} for it in (0, 1)
    ]
    data = SimpleNamespace(dataset=batches, dataloader=batches, batch_size=1)
    monkeypatch.setattr(scepter.DATASETS, "classes", {"Two": lambda cfg, logger: data})
    hook = built(stock.ValLossHook, DATA={"NAME": "Two"}, VAL_INTERVAL=2, META_FIELD=["kind"])
    run = train(hook, provide(timesteps=10), steps=4)
    summary = json.loads((tmp_path / "val_loss/history.json").read_text())["summary"]
    means = [it["all"] for it in summary.values()] if stock is scepter else summary["all"].values()
    assert list(means) == pytest.approx([-0.15, -0.45, -0.6])
    assert run.model.training and any((tmp_path / "val_loss").rglob("summary.png"))


def test_a_checkpoint_has_the_name_that_a_configuration_gives(train, names, tmp_path):
    entry = {"NAME": "CheckpointHook", "INTERVAL": 2, "SAVE_NAME_PREFIX": "step", "SAVE_LAST": True}
    run = train(load=loading(entry), steps=3)
    run.trainer.load_weights(tmp_path / "checkpoints/step-2")
    assert run.model.w.item() == pytest.approx(-0.2)
    assert (tmp_path / "checkpoints/step-last").resolve().name == "step-00000003"


def test_resume_from_is_not_passed_over(train):
    with pytest.raises(ConfigError, match="RESUME_FROM"):
        loading(RESUME_FROM="old.pth")()


# Writes


def test_a_changed_loss_counts_or_is_refused(train):
    mute = partial(doing, -1, after_iter=lambda it: it.loss.mul_(0))
    assert train(mute(), built(scepter.BackwardHook), own_update=True, work_dir=None).w == 0
    with pytest.raises(ConfigError, match=r"changes the loss.*forward_only"):
        train(mute())


def test_outputs_are_one_dict(train, tmp_path):
    seen = []
    first = doing(1, after_iter=lambda it: it.iter_outputs.update(extra=it.iter))
    second = doing(
        after_iter=lambda it: seen.append(it.iter_outputs["extra"]),
        after_all_iter=lambda it: it.epoch_outputs["train"].update(own=5),
        after_epoch=lambda it: seen.extend(it.epoch_outputs["train"][k] for k in ("extra", "own")),
    )
    train(first, second, epochs=1)
    assert seen == [0, 1, 2, 3, 1.5, 5]
    assert logged_rows(tmp_path)[-1]["train/own"] == 5


@pytest.mark.parametrize(
    "write",
    [
        lambda it: setattr(it, "num_folds", 2),
        lambda it: setattr(it, "loss", None),
        lambda it: it._total_iter.update(train=0),
        lambda it: it.datas.pop("train"),
    ],
)
def test_a_write_that_would_be_lost_is_refused(train, write):
    with pytest.raises(ConfigError, match="does not let a hook"):
        train(doing(after_iter=write))


def test_an_object_is_bytes_that_serve_in_a_with(tmp_path):
    scepter.FS.put_object(b"ab", tmp_path / "a")
    with scepter.FS.get_object(tmp_path / "a") as inside:
        assert inside == scepter.FS.get_object(tmp_path / "a") == b"ab"


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_cache_is_emptied_at_its_interval(train, monkeypatch, is_loaded):
    calls = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append(None))
    if is_loaded:
        train(load=loading({"NAME": "BackwardHook", "EMPTY_CACHE_STEP": 3}), steps=7)
    else:
        train(built(scepter.BackwardHook, EMPTY_CACHE_STEP=3), steps=7)
    assert len(calls) == len([0, 3, 6])


def test_a_configuration_builds_the_data_that_is_registered(train, monkeypatch):
    data = SimpleNamespace(dataloader=[torch.ones(1)])
    monkeypatch.setitem(scepter.DATASETS.classes, "Ones", lambda cfg, logger: data)
    entry = {"NAME": "ValLossHook", "DATA": {"NAME": "Ones"}, "META_FIELD": []}
    run = train(load=loading(entry), steps=2)
    assert run.trainer.metrics.latest("val_loss/loss") == pytest.approx(-0.2)
