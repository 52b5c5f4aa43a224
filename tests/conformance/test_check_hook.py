import inspect
import random
import time

import numpy as np
import optuna
import pytest

import hookcore.hooks
from hookcore import ArrayLoader, ConfigError, Hook, MonitorHook, schedules
from hookcore.conformance import check_hook
from hookcore.conformance._fixtures import samples

# Options that make a hook do something within nine iterations. A hook that is not listed here
# is still found, and is checked with an interval of 2 if it has one.
OPTIONS = {
    "BackwardHook": {"accumulate": 2, "clip_norm": 0.1},
    "CheckpointHook": {"monitor": "val/loss", "mode": "min", "keep_best": 2},
    "EarlyStopHook": {"monitor": "val/loss", "mode": "max", "patience": 1, "restore_best": True},
    "EvalHook": {"max_batches": 1, "at_start": True},
    "FreezeHook": {"pattern": "0", "until": 4},
    "LrHook": {"factor": schedules.cosine(), "warmup": schedules.Warmup(4, "fix")},
    "MetricHook": {"metric": max, "inputs": "loss", "name": "worst", "modes": ("train", "val")},
    "ModelEmaHook": {"decay": 0.5},
    "OptunaHook": {"trial": optuna.trial.FixedTrial({}), "monitor": "val/loss"},
    "PredictionWriterHook": {"folder": "predictions"},
    "ProfilerHook": {"start": 2, "iters": 2, "timer_only": True},
    "ProgressHook": {"enabled": True},
    "ReduceLrOnPlateauHook": {"monitor": "val/loss", "mode": "max", "patience": 1},
    "SwaHook": {"start": 3},
    "TimeLimitHook": {"limit": "8 h"},
    "ValLossHook": {"data": ArrayLoader(samples(8), 4)},
}
# The last two need a model with Hugging Face's methods; the scenarios in pretrained.py have one.
NOT_CHECKED = ("LoggerHook", "GenerateHook", "SavePretrainedHook")
BUILT_IN = [name for name in hookcore.hooks.__all__ if name not in NOT_CHECKED]


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_hook(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind = getattr(hookcore.hooks, name)
    interval = {"every": 2} if "every" in inspect.signature(kind).parameters else {}
    check_hook(lambda: kind(**interval, **OPTIONS.get(name, {})), "torch")


class Scratch(Hook):
    """Keeps nothing that outlives its use, and so needs no state."""

    def before_run(self, trainer):
        self.started, self.folder = time.perf_counter(), trainer.work_dir
        self.losses = []

    def before_val_epoch(self, trainer):
        self.losses.clear()

    def after_val_iter(self, trainer):
        self.losses.append(float(trainer.outputs["loss"]))

    def after_val_epoch(self, trainer):
        trainer.log({"val/worst": max(self.losses), "seconds": time.perf_counter() - self.started})

    def after_checkpoint(self, trainer, path):
        self.saves = getattr(self, "saves", 0) + 1


def test_scratch_values_timers_and_paths_are_no_fault():
    check_hook(Scratch)


class Widens(Hook):
    """Its state comes back with the same values in other types."""

    def __init__(self):
        self.best, self.counts = np.float32(0.1), np.zeros(2, np.int32)

    def after_train_iter(self, trainer):
        self.counts += self.best > 0

    def state_dict(self):
        return {"best": float(self.best), "counts": self.counts.tolist()}

    def load_state_dict(self, state):
        self.best, self.counts = state["best"], np.array(state["counts"], np.int64)


def test_a_value_restored_in_another_dtype_is_no_fault():
    check_hook(Widens, "torch")


class EpochSum(Hook):
    total = 0.0

    def after_train_iter(self, trainer):
        self.total += trainer.metrics.latest("train/loss")

    def after_train_epoch(self, trainer):
        self.total = 0.0


class FirstLoss(Hook):
    def after_train_iter(self, trainer):
        if trainer.step == 1:
            self.first = trainer.metrics.latest("train/loss")


class OwnGenerator(Hook):
    def __init__(self, seed=0):
        self.generator = random.Random(seed)

    def before_train_iter(self, trainer):
        trainer.set_lr_factor(self, self.generator.random())


class ForgetsSuper(MonitorHook):
    def on_value(self, trainer, value, improved): ...

    def load_state_dict(self, state): ...


class Untidy(Hook):
    def after_run(self, trainer):
        self.result = 1

    def teardown(self, trainer):
        del self.result


@pytest.mark.parametrize(
    ("make_hook", "message"),
    [
        (EpochSum, r"part at step 2.*self\.total is"),
        (FirstLoss, r"in after_run.*Not restored: self\.first"),
        (OwnGenerator, r"part at step 1, in before_train_iter.*self\.generator"),
        (lambda: OwnGenerator(None), "not deterministic"),
        (lambda: ForgetsSuper("val/loss", "max"), r"Not restored: self\.best"),
        (Untidy, "fails after an error.*AttributeError"),
    ],
)
def test_faults_are_named(make_hook, message):
    with pytest.raises(AssertionError, match=message):
        check_hook(make_hook, "torch")


def test_an_attribute_can_be_ignored_and_an_instance_is_refused():
    check_hook(EpochSum, ignore=["total"])
    with pytest.raises(ConfigError, match="lambda"):
        check_hook(Scratch())
