"""Modes, checkpoints without the base model, the hooks' own files, and the best checkpoint."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, CheckpointError, Hook
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    On,
    at_step,
    dot_trainer,
    layers,
    mlp_trainer,
    ones,
    pair_trainer,
    pair_values,
    rows,
    samples,
    scores,
    squared_error,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.hooks import CheckpointHook, EarlyStopHook, ModelEmaHook


@about("modes")
def a_loaded_model_trains_but_its_frozen_statistics_stay(kit: Kit, folder: Path) -> None:
    model = kit.mlp(layers(4, 8, 2), dropout=0.5, batchnorm=True)
    model.eval()
    modes = On(after_train_iter=lambda it: kit.modes(it.model))
    trainer = kit.trainer(model, kit.optimizer(model, "sgd", 0.1), squared_error, hooks=[modes])
    statistics = trainer.get_weights().keys() - trainer.parameters().keys()
    [norm] = {name.rpartition(".")[0] for name in statistics if "mean" in name}
    trainer.set_trainable(norm, False)
    before = trainer.get_weights(norm)
    trainer.fit([samples(4)], [samples(4)], max_epochs=2)
    equal(modes.seen, [[False, True]] * 2, "the modes of the normalisation and the dropout")
    equal(trainer.get_weights(norm), before, "the frozen layer")


@about("modes")
def a_mode_that_a_hook_has_set_is_resumed(kit: Kit, folder: Path) -> None:
    for limit in (1, 2):
        freeze = at_step(1, lambda it: kit.freeze_batchnorm(it.model))
        modes = On(before_train_iter=lambda it: kit.modes(it.model))
        trainer = mlp_trainer(kit, freeze, modes, batchnorm=True, work_dir=folder)
        trainer.fit([samples(4)] * 2, max_iters=limit)
    equal(modes.seen, [[False, True]])


def _on_a_base(kit: Kit, base: float, *hooks: Hook, **options: Any) -> BaseTrainer:
    trainer = pair_trainer(kit, *hooks, **options)
    trainer.set_weights({"a.w": np.array([base], "f4")})
    trainer.set_trainable("a", False)
    return trainer


@about("checkpoints")
def frozen_weights_are_left_out_and_checked(kit: Kit, folder: Path) -> None:
    def fit(base: float, limit: int) -> BaseTrainer:
        thaw = at_step(3, lambda it: it.set_trainable("a", True))
        freeze = On(after_train_epoch=lambda it: it.set_trainable("a", False))
        hooks = CheckpointHook(save_frozen=False), ModelEmaHook(0.5), thaw, freeze
        trainer = _on_a_base(kit, base, *hooks, work_dir=folder)
        trainer.fit(ones(4), max_iters=limit)
        return trainer

    def stored(step: int) -> list[str]:
        return sorted(kit.read_weights(folder / "checkpoints" / f"step-{step:08d}"))

    fit(7, 2)
    equal(stored(2), ["b.w"], "the stored weights")
    with raises(CheckpointError, "base model", "a.w"):
        fit(8, 3)
    with raises(CheckpointError, "base model", "a.w"):
        _on_a_base(kit, 8).load_weights(folder)
    (loaded := _on_a_base(kit, 7)).load_weights(folder, ema=True)
    close(pair_values(loaded), [7, -0.125], "the average on its base")
    fit(7, 5)
    equal(stored(5), ["a.w", "b.w"], "the stored weights, once the base has been trained")
    close(pair_values(fit(7, 6)), [6.9, -0.6])


@about("checkpoints")
def the_best_weights_need_no_copy_of_the_base(kit: Kit, folder: Path) -> None:
    stop = EarlyStopHook("val/score", "min", 1, restore_best=True)
    hooks = CheckpointHook(save_frozen=False), stop, scores([2, 1, 3])
    trainer = _on_a_base(kit, 7, *hooks, work_dir=folder)
    trainer.fit(ones(1), ones(1), max_epochs=9)
    close(pair_values(trainer), [7, -0.2])
    equal(list(stop.state_dict()["best weights"]), ["b.w"])


@about("checkpoints")
def a_hooks_files_belong_to_the_checkpoint(kit: Kit, folder: Path) -> None:
    def write(trainer: BaseTrainer, place: Path) -> None:
        (place / "adapter").mkdir()
        for name in ("adapter/w.txt", "model.safetensors", "model.pdparams"):
            (place / name).write_text(f"{w_of(trainer):.1f}")

    for limit in (3, 4):
        trainer = dot_trainer(
            kit, On(before_checkpoint=write), CheckpointHook(keep=1), work_dir=folder
        )
        trainer.fit(ones(1), max_epochs=limit)
    [checkpoint] = (folder / "checkpoints").iterdir()
    for name in ("adapter/w.txt", "model.safetensors"):
        equal((checkpoint / name).read_text(), "-0.4")
        expect(name in json.loads((checkpoint / "manifest.json").read_text())["files"], name)
    (checkpoint / "adapter/w.txt").write_text("-0.5")
    with raises(CheckpointError, "adapter/w.txt does not match"):
        trainer.load_weights(checkpoint)
    clash = On(before_checkpoint=lambda _, place: (place / "state.json").write_text("{}"))
    with raises(CheckpointError, "'state.json' in before_checkpoint"):
        dot_trainer(kit, clash, work_dir=folder / "other").fit(ones(1), max_epochs=1)


@about("checkpoints")
def the_best_checkpoint_gives_the_weights_that_were_scored(kit: Kit, folder: Path) -> None:
    for evaluates_average, wanted in ((True, -0.125), (False, -0.2)):
        run, ema = folder / str(evaluates_average), ModelEmaHook(0.5, evaluate=evaluates_average)
        hooks = ema, scores([3, 1, 2, 4]), CheckpointHook(keep=1, monitor="val/score", mode="min")
        trainer = dot_trainer(kit, *hooks, work_dir=run)
        equal(trainer.best_checkpoint, None)
        trainer.fit(ones(1), ones(1), max_epochs=4)
        equal(trainer.best_checkpoint, run / "checkpoints" / "step-00000002")
        (other := dot_trainer(kit)).load_weights(run, best=True)
        close(w_of(other), wanted)


@about("update")
def several_optimizers_share_one_backward_pass(kit: Kit, folder: Path) -> None:
    def fit(limit: int) -> BaseTrainer:
        model = kit.group(a=kit.dot([0.0]), b=kit.dot([0.0]))
        both = [kit.optimizer(model.a, "momentum", 0.1), kit.optimizer(model.b, "sgd", 1.0)]
        halve = On(before_train_iter=lambda it: it.set_lr_factor(halve, 0.5))
        options: dict[str, Any] = {"hooks": [halve], "work_dir": folder, "trains": ["a", "b"]}
        trainer = kit.trainer(model, both, lambda it, x: (it.a(x) + it.b(x)).mean(), **options)
        trainer.fit(rows(1, 1), max_iters=limit)
        return trainer

    fit(1)
    close(pair_values(fit(2)), [-0.05 * 2.9, -1.0])
