"""An equal-weight average, and running statistics that fit it."""

from pathlib import Path
from typing import Any

import numpy as np

from hookcore import ArrayLoader, BaseTrainer, ConfigError, Hook
from hookcore._run.run import run_of
from hookcore.conformance._expect import close, equal, expect, raises, warns
from hookcore.conformance._fixtures import (
    Crash,
    On,
    crash_after,
    dot_trainer,
    mlp_trainer,
    ones,
    samples,
    w_of,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.hooks import CheckpointHook, ModelEmaHook, SwaHook


@scenario
def the_model_ends_with_the_plain_mean(kit: Kit, folder: Path) -> None:
    for start, every, steps in (
        (3, 2, [4, 6, 8]),
        ("2 epochs", "1 epoch", [4, 6, 8]),
        ("3 epochs", 1, [6, 7, 8]),
    ):
        trainer = dot_trainer(kit, SwaHook(start, every))
        history = trainer.fit(ones(2), ones(1), max_epochs=4)
        close([w_of(trainer), history["val/loss"][-1]], [-0.1 * np.mean(steps), -0.8])
    with warns("averaged nothing by step 2"):
        dot_trainer(kit, SwaHook(3, 1)).fit(ones(2), max_epochs=1)


@scenario
def a_run_that_is_extended_goes_on_from_the_trained_weights(kit: Kit, folder: Path) -> None:
    for work_dir in (None, folder):
        trainer = dot_trainer(kit, SwaHook(1, 1), work_dir=work_dir)
        for epochs, mean in ((1, 1.5), (2, 2.5)):
            trainer.fit(ones(2), max_epochs=epochs)
            close(w_of(trainer), -0.1 * mean, f"w after {epochs} epochs")
    other = dot_trainer(kit)
    other.load_weights(folder / "swa.safetensors")
    close(w_of(other), -0.25, "w in the file")


def load_natively(trainer: BaseTrainer, w: float) -> None:
    """As a script would with its framework, without a word to the trainer."""
    run_of(trainer).state.engine.weights.load({"w": np.array([w], "f4")})


@scenario
def no_ema_stands_in_for_weights_that_the_script_loads(kit: Kit, folder: Path) -> None:
    trainer = dot_trainer(kit, ModelEmaHook(0.5))
    trainer.fit(ones(2), max_epochs=1)
    close(trainer.evaluate(ones(1))["val/loss"], -0.125, "the average's loss")
    load_natively(trainer, 7)
    close(trainer.evaluate(ones(1))["val/loss"], 7, "the loss after the edit")


def statistics_of(weights: dict[str, Any]) -> list[Any]:
    return [next(it for k, it in weights.items() if word in k) for word in ("mean", "var")]


def _check_statistics(trainer: BaseTrainer, inputs: Any) -> None:
    """`inputs` has the batches on its first axis. The layer normalises them as they are."""
    mean, variance = statistics_of(trainer.get_weights())
    close(mean, inputs.mean(1).mean(0), "the running mean", tolerance=2e-6)
    unbiased = trainer.backend == "torch"
    close(variance, inputs.var(1, ddof=unbiased).mean(0), "the running variance", tolerance=2e-6)


@scenario
def statistics_are_recomputed_and_a_resume_is_exact(kit: Kit, folder: Path) -> None:
    def run(work_dir: Path, *more: Hook) -> BaseTrainer:
        hooks = SwaHook(2, 1, data=data), CheckpointHook(1), *more
        trainer = mlp_trainer(kit, *hooks, dropout=0.3, batchnorm=True, work_dir=work_dir)
        trainer.fit(data, max_epochs=2)
        return trainer

    data = ArrayLoader(samples(12), 4)
    each = On(after_train_iter=lambda it: it.get_weights(list(it.parameters())))
    trainer = run(folder / "unbroken", each)
    means = {name: np.mean([it[name] for it in each.seen[1:]], 0) for name in each.seen[0]}
    close(trainer.get_weights(list(means)), means, "the parameters")
    _check_statistics(trainer, samples(12)[0].reshape(3, 4, 4))
    with raises(Crash):
        run(folder / "broken", crash_after(4))
    equal(run(folder / "broken").get_weights(), trainer.get_weights(), "the resumed run")


@scenario
def data_that_cannot_be_read_again_is_refused_at_once(kit: Kit, folder: Path) -> None:
    trainer = mlp_trainer(kit, SwaHook(1, 1, data=iter([samples(4)])), batchnorm=True)
    with raises(ConfigError, "cannot start again"):
        trainer.fit([samples(4)], max_epochs=1)
    expect(trainer.step == 0, "It has trained first.")


def _on_a_rank(kit: Kit, rank: int) -> Any:
    data = ArrayLoader(samples(16), 4)
    own = data if "data" in kit.host_owns else None
    trainer = mlp_trainer(kit, SwaHook(1, 1, data=own), batchnorm=True)
    trainer.fit(data, max_epochs=1)
    _check_statistics(trainer, samples(16)[0].reshape(4, 4, 4))
    return trainer.get_weights()


@scenario
def statistics_cover_all_ranks(kit: Kit, folder: Path) -> None:
    equal(*on_ranks(kit, _on_a_rank))
