"""A small GAN, which learns to draw numbers around 3: two optimizers and a step of its own.

python examples/gan.py jax
"""

import argparse

import numpy as np

from hookcore import ArrayLoader, schedules
from hookcore.hooks import LogHook, LrHook, ModelEmaHook


def generator_loss(model, batch):
    return ((model.critic(model.generator(batch["noise"])) - 1) ** 2).mean()


def critic_loss(model, batch):
    fake = model.critic(model.generator(batch["noise"]))
    return ((model.critic(batch["real"]) - 1) ** 2).mean() + (fake**2).mean()


def step_fn(trainer):
    for _ in range(2):
        trainer.update("critic")
    trainer.update()


def on_torch():
    import torch
    from torch import nn

    from hookcore.backends.torch import Trainer

    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    model = nn.ModuleDict({"generator": nn.Linear(1, 1), "critic": critic})
    return Trainer, model, lambda part: torch.optim.Adam(part.parameters(), 0.02, (0.5, 0.999))


def on_paddle():
    import paddle
    from paddle import nn

    from hookcore.backends.paddle import Trainer

    paddle.seed(0)
    critic = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    model = nn.LayerDict({"generator": nn.Linear(1, 1), "critic": critic})
    return (
        Trainer,
        model,
        lambda part: paddle.optimizer.Adam(0.02, 0.5, parameters=part.parameters()),
    )


def on_jax():
    import optax
    from flax import nnx

    from hookcore.backends.jax import Trainer

    rngs = nnx.Rngs(0)
    critic = nnx.Sequential(nnx.Linear(1, 32, rngs=rngs), nnx.tanh, nnx.Linear(32, 1, rngs=rngs))
    model = nnx.Dict(generator=nnx.Linear(1, 1, rngs=rngs), critic=critic)
    return Trainer, model, lambda part: optax.adam(0.02, b1=0.5)


BACKENDS = {"torch": on_torch, "paddle": on_paddle, "jax": on_jax}


def main(backend, iters=500, work_dir=None):
    trainer_class, model, adam = BACKENDS[backend]()
    trainer = trainer_class(
        model,
        adam(model.generator),
        generator_loss,
        trains="generator",
        step_fn=step_fn,
        hooks=[LrHook(factor=schedules.linear()), ModelEmaHook(0.95), LogHook(100)],
        work_dir=work_dir,
    )
    trainer.add_optimizer("critic", adam(model.critic), critic_loss, trains="critic")
    draw = np.random.default_rng(0).normal
    arrays = {"noise": draw(size=(4096, 1)), "real": draw(3, 0.5, (4096, 1))}
    data = ArrayLoader(arrays, 64, shuffle=True)
    trainer.fit(data, max_iters=iters)
    fakes = np.concatenate(trainer.predict(data, lambda model, it: model.generator(it["noise"])))
    print(f"generated: {fakes.mean():.2f} +- {fakes.std():.2f}; real: 3.00 +- 0.50")
    return fakes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("--work-dir")
    main(**vars(parser.parse_args()))
