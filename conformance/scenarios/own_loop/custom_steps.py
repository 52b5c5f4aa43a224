"""More than one loss and one optimizer."""

from pathlib import Path
from typing import Any

from hookcore import ArrayLoader, BaseTrainer, Hook, schedules
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import (
    Crash,
    On,
    crash_after,
    layers,
    ones,
    samples,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import about
from hookcore.hooks import BackwardHook, CheckpointHook, LrHook, ModelEmaHook


@about("update")
def each_optimizer_trains_its_own_part(kit: Kit, folder: Path) -> None:
    model = kit.group(a=kit.dot([1.0]), b=kit.dot([2.0]))

    def product(model: Any, x: Any) -> Any:
        return (model.a(x) * model.b(x)).mean()

    looks = On(before_update=lambda it: {name: g.item() for name, g in it.gradients().items()})
    hooks = [looks, LrHook(factor=schedules.constant(0.5))]
    trainer = kit.trainer(
        model, kit.optimizer(model.a, "sgd", 0.2), product, hooks=hooks, trains="a"
    )
    trainer.add_optimizer("second", kit.optimizer(model.b, "sgd", 2.0), product, trains="b")
    history = trainer.fit(ones(1), max_epochs=1)
    close(looks.seen[0], {"a.w": 2}, "the first gradients")
    close(looks.seen[1], {"b.w": 0.8}, "the second gradients")
    close(trainer.get_weights(), {"a.w": [0.8], "b.w": [1.2]}, "the weights")
    close(history, {"train/loss": [2], "train/second/loss": [1.6]}, "the history")


def gan_trainer(kit: Kit, work_dir: Path, *hooks: Hook) -> BaseTrainer:
    """A least-squares GAN whose critic takes two updates for each of the generator's."""

    def generator_loss(model: Any, batch: Any) -> Any:
        return ((model.critic(model.generator(batch[0])) - 1) ** 2).mean()

    def critic_loss(model: Any, batch: Any) -> Any:
        fake = model.critic(model.generator(batch[0]))
        return ((model.critic(batch[1]) - 1) ** 2).mean() + (fake**2).mean()

    def step_fn(trainer: BaseTrainer) -> Any:
        before, after = (trainer.update("critic")["loss"] for _ in range(2))
        trainer.update()
        return {"critic_gain": before - after}

    generator = kit.mlp(layers(4, 8, 2), dropout=0.2)
    model = kit.group(generator=generator, critic=kit.mlp(layers(2, 8, 1)))
    usual = [BackwardHook(clip_norm=1), LrHook(warmup=4), ModelEmaHook(0.9), CheckpointHook(3)]
    options = {"hooks": [*usual, *hooks], "work_dir": work_dir, "seed": 0, "step_fn": step_fn}
    optimizer = kit.optimizer(model.generator, "adamw", 0.01)
    trainer = kit.trainer(model, optimizer, generator_loss, trains="generator", **options)
    optimizer = kit.optimizer(model.critic, "adamw", 0.02)
    trainer.add_optimizer("critic", optimizer, critic_loss, trains="critic")
    return trainer


@about("update")
def a_gan_resumes_exactly(kit: Kit, folder: Path) -> None:
    def run(name: str, *hooks: Hook) -> Any:
        trainer = gan_trainer(kit, folder / name, *hooks)
        data = ArrayLoader(samples(16), 4, shuffle=True)
        return trainer.fit(data, data, max_epochs=2), trainer.get_weights()

    unbroken = run("unbroken")
    trained = ["critic/grad_norm", "critic/loss", "critic_gain", "grad_norm", "loss"]
    equal(sorted(unbroken[0]), [*(f"train/{it}" for it in trained), "val/loss"])
    with raises(Crash):
        run("broken", crash_after(7))
    equal(run("broken"), unbroken, "the resumed run")
