"""Hooks that freeze a layer, edit gradients or anneal a number, and requests that are not lost."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import BaseTrainer, ConfigError, Hook
from hookcore.conformance._expect import close, equal, expect, raises
from hookcore.conformance._fixtures import (
    On,
    at_step,
    dot_trainer,
    logged_rows,
    mean_output,
    ones,
    pair_trainer,
    pair_values,
    rows,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import BackwardHook, LogHook, ModelEmaHook


@scenario
def patterns_choose_whole_segments(kit: Kit, folder: Path) -> None:
    model = kit.group(a=kit.dot([3.0, 4.0]), ab=kit.dot([1.0]), b=kit.dot([2.0]))
    trainer = kit.trainer(model, None, mean_output)
    found = {name: (it.shape, it.trainable) for name, it in trainer.parameters().items()}
    equal(found, {"a.w": ((2,), True), "ab.w": ((1,), True), "b.w": ((1,), True)})
    for pattern, names in (("a", "a.w"), ("a*", "a.w ab.w"), (["b.w", "a"], "a.w b.w")):
        equal(sorted(trainer.get_weights(pattern)), names.split(), f"the names for {pattern}")
    close(trainer.norms("weights"), {"a.w": 5, "ab.w": 1, "b.w": 2})
    with raises(ConfigError, "'c' matches nothing", "ab.w"):
        trainer.set_trainable(["a", "c"], False)
    expect(trainer.parameters()["a.w"].trainable, "a refused call has frozen something")


def _freeze_for_a_while() -> list[Hook]:
    return [
        at_step(1, lambda it: it.set_trainable("a", False)),
        at_step(3, lambda it: it.set_trainable("a", True), "before_train_iter"),
    ]


@scenario
def a_frozen_parameter_stands_still_with_its_momentum(kit: Kit, folder: Path) -> None:
    seen = On(after_train_iter=lambda it: pair_values(it)[0])
    trainer = pair_trainer(kit, *_freeze_for_a_while(), seen, kind="momentum")
    trainer.fit(ones(4), max_epochs=1)
    close(seen.seen, [-0.1, -0.1, -0.1, -0.1 - 0.19], "the frozen one")
    close(pair_values(trainer)[1], -0.1 * (1 + 1.9 + 2.71 + 3.439), "the other")
    decayed = pair_trainer(kit, kind="adamw")
    decayed.set_weights({"a.w": np.ones(1, "f4")})
    decayed.set_trainable("a", False)
    decayed.fit(ones(2), max_epochs=1)
    equal(pair_values(decayed)[0], 1.0, "a frozen weight under decay")


def _freeze_on_ranks(kit: Kit, rank: int) -> Any:
    trainer = pair_trainer(kit, at_step(1, lambda it: it.set_trainable(["a", "b"], True)))
    trainer.set_trainable("a", False)
    trainer.fit(rows(*[1.0 + 2 * rank] * 2), max_epochs=1)
    trainer.set_trainable("b", False)
    trainer.fit(rows(*[1.0 + 2 * rank] * 2), max_epochs=2)
    return pair_values(trainer)


@scenario
def freezing_works_on_ranks(kit: Kit, folder: Path) -> None:
    close(on_ranks(kit, _freeze_on_ranks), [[-0.6, -0.4]] * 2)


@scenario
def trainability_and_the_average_are_resumed(kit: Kit, folder: Path) -> None:
    def run(limit: int) -> Any:
        thaw, ema = at_step(2, lambda it: it.set_trainable("a", True)), ModelEmaHook(0.5)
        trainer = pair_trainer(kit, ema, thaw, work_dir=folder)
        trainer.set_trainable("a", False)
        trainer.fit(ones(4), max_iters=limit)
        return pair_values(trainer)[0], trainer.to_numpy(ema.weights())["a.w"][0]

    close([run(1), run(3), run(4)], [(0, 0), (-0.1, -0.05), (-0.2, -0.125)])


@scenario
def what_the_script_thaws_between_two_fits_stays_thawed(kit: Kit, folder: Path) -> None:
    trainer = pair_trainer(kit, work_dir=folder)
    trainer.set_trainable("a", False)
    trainer.fit(ones(2), max_epochs=1)
    trainer.set_trainable("a", True)
    trainer.fit(ones(2), max_epochs=2)
    close(pair_values(trainer), [-0.2, -0.4])


@scenario
def gradients_are_measured_and_replaced(kit: Kit, folder: Path) -> None:
    def steer(trainer: BaseTrainer) -> Any:
        before = trainer.norms("gradients")
        trainer.map_gradients(lambda name, gradient: gradient * -2, "a")
        return [before["a.w"], before["b.w"], trainer.gradients("a")["a.w"][0]]

    hook = On(before_update=steer)
    trainer = pair_trainer(kit, hook, BackwardHook(accumulate=2))
    trainer.fit(rows(1, 5), max_epochs=1)
    close(hook.seen, [[3, 3, -6]], "the gradients")
    close(pair_values(trainer), [0.6, -0.3])
    with raises(ConfigError, "before_update"):
        trainer.map_gradients(lambda name, gradient: gradient)
    forgetful = On(before_update=lambda it: it.map_gradients(lambda name, gradient: None))
    with raises(ConfigError, "must return a tensor", "shape"):
        pair_trainer(kit, forgetful).fit(ones(1), max_epochs=1)


def _weighted(model: Any, batch: Any, train: bool, values: Any) -> Any:
    return model(batch).mean() * (values["kl"] if train else 10)


@scenario
def values_reach_the_loss_and_are_saved_and_logged(kit: Kit, folder: Path) -> None:
    def run(limit: int) -> BaseTrainer:
        raises_it = On(after_train_iter=lambda it: it.step % 2 or it.set_value("kl", it.step))
        trainer = dot_trainer(kit, raises_it, LogHook(1), loss_fn=_weighted, work_dir=folder)
        trainer.set_value("kl", 1)
        trainer.fit(ones(6), ones(1), max_iters=limit)
        return trainer

    run(3)
    trainer = run(5)
    close(w_of(trainer), -0.1 * (1 + 1 + 2 + 2 + 4))
    equal(dict(trainer.values), {"kl": 4.0})
    close(trainer.history["val/loss"][-1], -10, "the loss without training")
    equal([it["kl"] for it in logged_rows(folder)], [1, 2, 2, 4, 4], "the logged values")
    with raises(ConfigError, "'kl'", "finite"):
        trainer.set_value("kl", float("nan"))


class _Halves(Hook):
    def before_train_iter(self, trainer: BaseTrainer) -> None:
        trainer.set_lr_factor(self, 0.5)


@scenario
def hooks_of_one_name_have_a_factor_each(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, _Halves(), _Halves())
    trainer.fit(ones(1), max_epochs=1)
    close(w_of(trainer), -0.025)


@scenario
def weights_set_during_an_evaluation_stay(kit: Kit, folder: Path) -> None:
    sets = On(after_val_epoch=lambda it: it.set_weights({"w": np.array([5.0], "f4")}))
    trainer = dot_trainer(kit, ModelEmaHook(0.5), sets)
    trainer.fit(ones(4), ones(1), max_epochs=1)
    equal(w_of(trainer), 5.0)
