"""Metrics, evaluation, prediction and the moving average."""

from pathlib import Path

from hookcore import ArrayLoader
from hookcore.conformance._expect import equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    at_step,
    crash,
    mlp_trainer,
    samples,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.hooks import EvalHook, ModelEmaHook


@about("modes")
def a_layers_mode_outlasts_an_evaluation(kit: Kit, folder: Path) -> None:
    seen = On(after_iter=lambda it: (it.mode, *kit.modes(it.model)))
    freeze = at_step(1, lambda trainer: kit.freeze_batchnorm(trainer.model))
    trainer = mlp_trainer(kit, EvalHook(1), seen, freeze, dropout=0.5, batchnorm=True)
    trainer.fit(ArrayLoader(samples(12), 4), ArrayLoader(samples(4, seed=5), 4), max_epochs=1)
    modes = seen.seen
    frozen, evaluating = ("train", False, True), ("val", False, False)
    equal(modes, [("train", True, True), evaluating, frozen, evaluating, frozen, evaluating])


@about("modes")
def a_failed_evaluation_restores_modes_and_weights(kit: Kit, folder: Path) -> None:
    before = On(after_train_epoch=lambda trainer: trainer.get_weights())
    trainer = mlp_trainer(kit, ModelEmaHook(0.9), before, On(after_val_iter=crash), dropout=0.5)
    with raises(Crash):
        trainer.fit(ArrayLoader(samples(8), 4), ArrayLoader(samples(4), 4), max_epochs=1)
    equal([trainer.get_weights(), kit.modes(trainer.model)], [before.seen[0], [True]])
