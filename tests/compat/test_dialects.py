import json

import pytest
import yaml

from hookcore import ConfigError, Every, hooks
from hookcore.compat import cpu, modelscope, scepter
from hookcore.conformance._fixtures import On, dot_trainer, ones


@pytest.fixture
def written(tmp_path):
    def written(content, name="mine.yaml"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return written


def rates_with(kit, load, path, batches=2, epochs=2, scheduled=True):
    model = kit.dot([0.0])
    optimizer = kit.optimizer(model, "sgd", 0.8)
    loaded = load(path, scheduler=kit.halving_scheduler(optimizer, 0.8) if scheduled else None)
    rates = On(after_train_iter=lambda trainer: trainer.lr)
    trainer = kit.trainer(model, optimizer, lambda m, x: m(x).mean(), hooks=[*loaded, rates])
    trainer.fit(ones(batches), ones(1), max_epochs=epochs)
    return pytest.approx(rates.seen)


@pytest.mark.parametrize(
    ("base", "use", "message"),
    [
        (cpu.HookBase, lambda it: it.cur_itr, "self.trainer.cur_itr. Did you mean 'cur_iter'"),
        (cpu.HookBase, lambda it: it.ckpt_dir, "Give the Trainer a work_dir"),
        (modelscope.Hook, lambda it: it.parallel_groups, "trainer.parallel_groups"),
        (modelscope.Hook, lambda it: setattr(it, "_iter", 0), "set trainer._iter"),
        (modelscope.Hook, lambda it: setattr(it, "optimizer", 0), "set trainer.optimizer"),
        (scepter.Hook, lambda it: it.use_pl, "solver.use_pl"),
        (scepter.Hook, lambda it: scepter.we.use_pl, "we.use_pl"),
        (scepter.Hook, lambda it: scepter.FS.get_url, "FS.get_url"),
    ],
)
def test_what_is_not_provided_is_named(any_kit, base, use, message):
    class Mine(base):
        def after_iter(self, *view):
            use(*view or [self.trainer])

    with pytest.raises(ConfigError, match=message) as caught:
        dot_trainer(any_kit, Mine()).fit(ones(1), max_epochs=1)
    assert isinstance(caught.value, AttributeError)
    assert "hook Mine" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("base", "attribute", "value"),
    [
        (cpu.HookBase, "priority", 11),
        (modelscope.Hook, "PRIORITY", 101),
        (scepter.Hook, "priority", None),
    ],
)
def test_a_priority_out_of_range_is_refused(any_kit, base, attribute, value):
    with pytest.raises(ConfigError, match=f"Mine.*{value}"):
        dot_trainer(any_kit, type("Mine", (base,), {attribute: value})())


def test_one_object_twice_is_refused(any_kit):
    hook = cpu.HookBase()
    with pytest.raises(ConfigError, match="twice"):
        dot_trainer(any_kit, hook, hook)


def test_a_hook_takes_only_the_stages_that_it_overrides(any_kit):
    class Mine(modelscope.Hook):
        def after_epoch(self, trainer):
            pass

    trainer = dot_trainer(any_kit, Mine(), default_hooks=False)
    assert "after_train_epoch" in trainer.describe() and "_iter" not in trainer.describe()
    assert Mine().get_triggered_stages() == ["after_train_epoch"]
    assert not trainer.hooks[0].checkpointable


def test_an_evaluation_has_its_own_log_buffer(any_kit):
    seen = []

    class Mine(modelscope.Hook):
        def after_val_epoch(self, trainer):
            trainer.log_buffer.average()
            seen.append(trainer.log_buffer.output["loss"])

        after_train_epoch = after_val_epoch

    dot_trainer(any_kit, Mine()).fit(ones(2), ones(1), max_epochs=2)
    assert seen == pytest.approx([-0.05, -0.2, -0.25, -0.4])


def test_all_scepter_hooks_finish_a_stage_before_the_next_starts(any_kit):
    seen = []

    class Mine(scepter.Hook):
        def after_all_iter(self, solver):
            seen.append("all_iter")

        def after_epoch(self, solver):
            seen.append(solver.epoch_outputs["train"]["loss"])

    dot_trainer(any_kit, Mine(), Mine()).fit(ones(2), max_epochs=2)
    wanted = ["all_iter", "all_iter", -0.05, -0.05, "all_iter", "all_iter", -0.25, -0.25]
    assert seen == pytest.approx(wanted)


def test_scepters_test_list_runs_in_tests_and_predictions(any_kit):
    seen = []

    class Mine(scepter.Hook):
        def after_iter(self, solver):
            seen.append((solver.mode, solver.total_iter))

    trainer = dot_trainer(any_kit, Mine().in_mode("test"))
    trainer.fit(ones(1), ones(1), max_epochs=1)
    trainer.evaluate(ones(1), name="test")
    trainer.predict(ones(1))
    assert seen == [("test", 0), ("test", 1)]


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [0.8, 0.8, 0.4, 0.4]),
        ({"lr_strategy": "by_step"}, [0.8, 0.4, 0.2, 0.1]),
        (
            {"by_epoch": False, "warmup": {"type": "LinearWarmup", "warmup_iters": 2}},
            [0.08, 0.4 * 0.55, 0.2, 0.1],
        ),
        (
            {"by_epoch": False, "warmup": {"type": "ExponentialWarmup", "warmup_iters": 2}},
            [0.08, 0.4 * 0.1**0.5, 0.2, 0.1],
        ),
    ],
)
def test_modelscopes_scheduler_options(any_kit, written, options, rates):
    path = written({"train": {"lr_scheduler": {"type": "StepLR", "options": options}}})
    assert rates == rates_with(any_kit, modelscope.load_hooks, path)


def test_modelscopes_plateau(any_kit, written):
    scheduler = {"type": "ReduceLROnPlateau", "mode": "max", "factor": 0.5, "patience": 1}
    hook = {"type": "PlateauLrSchedulerHook", "metric_key": "loss"}
    path = written({"train": {"lr_scheduler": scheduler, "lr_scheduler_hook": hook}})
    assert rates_with(any_kit, modelscope.load_hooks, path, 1, 4, False) == [0.8, 0.8, 0.8, 0.4]


def test_modelscopes_own_and_stock_hooks(written, monkeypatch):
    monkeypatch.setattr(modelscope.HOOKS, "classes", {})

    @modelscope.HOOKS.register_module(module_name="Named")
    class Mine(modelscope.Hook):
        def __init__(self, scale=1.0, **more):
            self.options = scale, more

    entries = [
        {"type": "Named", "scale": "1e-3", "other": 2},
        {"type": "EarlyStopHook", "metric_key": "f1", "patience": "2"},
        {"type": "TensorboardHook", "interval": 5},
    ]
    path = written({"train": {"hooks": entries, "logging": {}}}, "configuration.json")
    mine, stopping, board, logger = modelscope.load_hooks(path)
    assert mine.options == (0.001, {"other": 2})
    assert (stopping.monitor, stopping.mode, stopping.patience) == ("val/f1", "max", 2)
    assert (board.every, logger.every) == (Every(5), Every(10))


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"hooks": [{"type": "TextLogerHook"}]}, "entry 1 .*Did you mean 'TextLoggerHook'"),
        ({"hooks": [{"type": "DeepspeedHook"}]}, "does not provide DeepspeedHook"),
        ({"logging": {"intervall": 1}}, "train.logging.*Did you mean 'interval'"),
        ({"checkpoint": {"period": {"push_to_hub": True}}}, "option 'push_to_hub'"),
        ({"hooks": [{"type": "TextLoggerHook"}], "logging": {}}, "given twice"),
        ({"checkpoint": {"period": {"save_strategy": "by_steps"}}}, "Did you mean 'by_step'"),
        ({"logging": 10}, "train.logging must be a mapping"),
    ],
)
def test_modelscopes_mistakes(written, train, message):
    with pytest.raises(ConfigError, match=rf"mine\.yaml: .*{message}"):
        modelscope.load_hooks(written({"train": train}))


@pytest.mark.parametrize(
    ("entries", "rates"),
    [
        ([], [0.8, 0.4, 0.2, 0.1]),
        ([{"NAME": "LrHook", "WARMUP_FUNC": None}], [0.8, 0.8, 0.4, 0.4]),
        ([{"NAME": "LrHook", "WARMUP_START_LR": 0.2}], [0.2, 0.2, 0.4, 0.4]),
        ([{"NAME": "LrHook", "WARMUP_START_LR": 0.2, "SET_BY_EPOCH": False}], [0.2, 0.3, 0.4, 0.4]),
    ],
)
def test_scepters_scheduler_options(any_kit, written, entries, rates):
    path = written({"SOLVER": {"TRAIN_HOOKS": entries}})
    assert rates == rates_with(any_kit, scepter.load_hooks, path)


def test_scepters_other_stock_hooks(any_kit, written, tmp_path):
    path = written("""
        solver:
          max_epochs: 2
          train_hooks:
            - {name: backwardhook, do_profile: yes, profile_active: "9"}
            - {NAME: CheckpointHook, INTERVAL: 2}
            - {NAME: ModelEmaHook, BETA: 5e-1}
            -
            - {NAME: SafetensorsHook, INTERVAL: 1_000}
            - {NAME: ValLossHook, DATA: {NAME: Any}, VAL_INTERVAL: 2, META_FIELD: []}
            - DistSamplerHook
          eval_hooks:
            - {NAME: CheckpointHook, SAVE_BEST: true, SAVE_BEST_BY: +loss}
    """)
    profiler, *loaded = scepter.load_hooks(path, val_loss_data=ones(1))
    assert isinstance(profiler, hooks.ProfilerHook) and (profiler.start, profiler.iters) == (3, 9)
    trainer = dot_trainer(any_kit, *loaded, work_dir=tmp_path / "run")
    trainer.fit(ones(1), ones(1), max_epochs=2)
    assert trainer.checkpoint_steps() == [1, 2]
    assert float(loaded[2].weights()["w"]) == pytest.approx(-0.125)
    assert trainer.metrics.latest("val_loss/loss") == pytest.approx(-0.2)
    assert (tmp_path / "run/safetensors/ldm_step-2.safetensors").is_file()


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        ({"TRAIN_HOOKS": [{"NAME": "LogHok"}]}, "TRAIN_HOOKS: entry 1 .*Did you mean 'LogHook'"),
        ({"EVAL_HOOKS": [{"NAME": "ProbeDataHook", "PROBE_INTERVAL": 1}]}, "'PROB_INTERVAL'"),
        ({"TRAIN_HOOKS": [{"NAME": "CheckpointHook", "PUSH_TO_HUB": True}]}, "'PUSH_TO_HUB'"),
        ({"TRAIN_HOOKS": [{"NAME": "ValLossHook"}]}, "val_loss_data="),
        ({"TRAIN_HOOK": []}, "Did you mean 'TRAIN_HOOKS'"),
        (None, "no SOLVER"),
    ],
)
def test_scepters_mistakes(written, solver, message):
    with pytest.raises(ConfigError, match=rf"mine\.yaml: .*{message}"):
        scepter.load_hooks(written({"SOLVER": solver}))


def test_config_reads_bases_and_variables(written, monkeypatch):
    monkeypatch.setenv("RATE", "1e-3")
    written("A: {B: 1, C: [{D: 2}]}", "base.yaml")
    config = scepter.Config(cfg_file=written("_BASE: ./base.yaml\nA:\n  B: ${RATE}"))
    copied = config.deep_copy()
    copied.A.B = 5
    assert (config.A.B, config.A.C[0].D, config.get("E", 3)) == (0.001, 2, 3)
    assert copied.get_dict() == {"A": {"B": 5, "C": [{"D": 2}]}}
    with pytest.raises(ConfigError, match="circle"):
        scepter.Config(cfg_file=written("_BASE: mine.yaml"))


def test_scepters_templates_are_yaml():
    options = {"A": {"value": 1e-4, "description": "One\nand two"}, "B": {"value": None}}
    text = scepter.dict_to_yaml("HOOK", "Mine", [options], set_name=True)
    assert yaml.safe_load(text) == {"HOOK": [{"NAME": "Mine", "A": 1e-4}]}
    assert "# One and two" in text and "# B:" in text


def test_a_failed_write_leaves_no_file(tmp_path):
    with pytest.raises(KeyError), scepter.FS.put_to(tmp_path / "a/b.txt") as path:
        scepter.FS.put_object(b"half", path)
        raise KeyError
    assert list((tmp_path / "a").iterdir()) == []
    with pytest.raises(ConfigError, match="local paths only"):
        scepter.FS.exists("memory://b.txt")
