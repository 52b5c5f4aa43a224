"""Hooks that follow a metric or keep an average, when their options or their folder change."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from hookcore.conformance._fixtures import (
    dot_trainer,
    ones,
    pair_trainer,
    pair_values,
    scores,
    w_of,
)
from hookcore.hooks import (
    CheckpointHook,
    EarlyStopHook,
    EvalHook,
    FreezeHook,
    ModelEmaHook,
    OptunaHook,
    SafetensorsHook,
    SwaHook,
)


def fit(kit, work_dir, steps, *hooks, resume="auto"):
    """The weight is minus the step."""
    hooks = *hooks, EvalHook(1), scores([5, 1, 4, 3, 2, 9])
    trainer = dot_trainer(kit, *hooks, work_dir=work_dir, lr=1)
    trainer.fit(ones(9), ones(1), max_iters=steps, resume=resume)
    return trainer


def best(**options):
    return CheckpointHook(None, 1, "val/score", "min", **options)


def test_a_keep_best_that_is_left_out_stays_the_runs(any_kit, tmp_path):
    fit(any_kit, tmp_path, 3, best(keep_best=3))
    assert fit(any_kit, tmp_path, 6, best()).checkpoint_steps() == [2, 4, 5, 6]


def test_a_run_from_another_folder_saves_its_own_best(any_kit, tmp_path):
    fit(any_kit, tmp_path / "a", 3, best())
    trainer = fit(any_kit, tmp_path / "b", 6, best(), resume=tmp_path / "a")
    assert trainer.best_checkpoint.name == "step-00000005"


@pytest.mark.parametrize("at_first", [False, True])
def test_restore_best_gives_no_weights_but_the_best_that_it_has_seen(any_kit, tmp_path, at_first):
    def run(steps, restore_best):
        stops = EarlyStopHook("val/score", "min", 9, restore_best=restore_best)
        return w_of(fit(any_kit, tmp_path, steps, stops))

    run(1, at_first), run(3, False)
    with pytest.warns(UserWarning, match="lacks the weights of its best"):
        assert run(6, True) == -5


@pytest.mark.parametrize(
    ("flags", "w"), [((False, True), -0.25), ((True, False), -0.5), ((True, True), -0.25)]
)
def test_the_average_that_is_exported_is_the_one_that_was_scored(any_kit, tmp_path, flags, w):
    hooks = [
        ModelEmaHook(decay, evaluate=flag, name=f"ema {decay}")
        for decay, flag in zip((0.5, 0.75), flags, strict=True)
    ]
    trainer = fit(any_kit, tmp_path, 1, *hooks, SafetensorsHook(ema=True))
    assert trainer.evaluate(ones(1))["val/loss"] == w
    trainer.load_weights(tmp_path, ema=True)
    assert w_of(trainer) == load_file(tmp_path / "safetensors/step-1.safetensors")["w"][0] == w


def test_a_trial_may_suggest_more_between_two_calls(any_kit, tmp_path):
    import optuna

    trial = optuna.create_study().ask()
    for steps, name in enumerate(["z", "a", "m"], 1):
        fit(any_kit, tmp_path, steps, hook := OptunaHook(trial, "val/score"))
        trial.suggest_float(name, 0, 1)
    assert hook.values == [5, 1, 4]


def test_swa_averages_nothing_from_before_a_start_that_was_moved(any_kit, tmp_path):
    fit(any_kit, tmp_path, 3, SwaHook(1, 1))
    assert w_of(fit(any_kit, tmp_path, 6, SwaHook(5, 1))) == -5.5


@pytest.mark.parametrize("is_broken_between", [False, True])
def test_a_frozen_weight_that_the_script_edits_is_stored(kit, tmp_path, is_broken_between):
    def build():
        return pair_trainer(
            kit, FreezeHook("a"), CheckpointHook(save_frozen=False), work_dir=tmp_path
        )

    def script(limit):
        (trainer := build()).fit(ones(1), max_epochs=1)
        trainer.set_weights({"a.w": np.full(1, 7, "f4")})
        trainer.fit(ones(1), max_epochs=limit)
        return pair_values(trainer)

    if is_broken_between:
        build().fit(ones(1), max_epochs=1)
    assert script(2) == pytest.approx([7, -0.2])
    assert script(3) == pytest.approx([7, -0.3])
    (fresh := pair_trainer(kit)).load_weights(tmp_path)
    assert pair_values(fresh) == pytest.approx([7, -0.3])
