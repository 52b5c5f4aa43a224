"""A small transformer with warm-up, clipping, EMA and TensorBoard, and a loop that does the same.

Two layers of width 128 with four heads; batches of 8 sequences of 64 out of 256 tokens. With the
argument "device" the loops take long turns, as an accelerator needs, and TensorBoard may be absent.
"""

import contextlib
import sys
import tempfile
from importlib.util import find_spec

import numpy as np
from small import flat_step
from timing import REPORT_EVERY, one_core, quiet, report, show, take_turns

from hookcore.hooks import BackwardHook, LrHook, ModelEmaHook, TensorboardLogHook

TOKENS = np.random.default_rng(0).integers(256, size=(8, 65))
AUTOMATIC = 'hookcore, micro_batch="auto"'
RATE, WARMUP, DECAY = 1e-4, 1000, 0.999
HAS_BOARD = "device" not in sys.argv or find_spec("tensorboard") is not None


def rate_at(step):
    return RATE * min(1, step / WARMUP)


@contextlib.contextmanager
def reporter():
    """What a plain loop does to put its loss on the console and into TensorBoard."""
    if not HAS_BOARD:
        yield lambda step, loss: step % REPORT_EVERY or print(float(loss), file=report)
        return
    from tensorboard.summary import Writer

    def write(step, loss):
        if step % REPORT_EVERY == 0:
            print(float(loss), file=report)
            writer.add_scalar("loss", float(loss), step)
            writer.add_scalar("lr", rate_at(step), step)

    with tempfile.TemporaryDirectory() as folder:
        writer = Writer(folder)
        yield write
        writer.close()


def with_hookcore(trainer_class, model, optimizer, loss_fn, micro_batch=None):
    folder = tempfile.TemporaryDirectory()
    backward = BackwardHook(clip_norm=1.0, micro_batch=micro_batch)
    hooks = [backward, LrHook(warmup=WARMUP), ModelEmaHook(DECAY)]
    hooks += [TensorboardLogHook(REPORT_EVERY, log_dir=folder.name)] * HAS_BOARD
    trainer = trainer_class(model, optimizer, loss_fn, hooks=hooks)
    return lambda batches, keep=folder: trainer.fit(batches, max_epochs=1)


def torch_device():
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or "cpu"


def torch_parts():
    import torch
    from torch import nn

    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(256, 128), *blocks, nn.Linear(128, 256)).to(torch_device())

    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    return model, torch.optim.AdamW(model.parameters(), RATE), loss_fn


def torch_plain(model, optimizer, loss_fn):
    import torch

    parameters = list(model.parameters())
    averages = [it.detach().clone() for it in parameters]
    blend = torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)

    def plain(batches):
        with reporter() as write:
            for step, batch in enumerate(batches, 1):
                optimizer.param_groups[0]["lr"] = rate_at(step)
                optimizer.zero_grad()
                loss = loss_fn(model, batch)
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                blend(averages, parameters, None)
                write(step, loss.detach())

    return plain


def on_torch():
    import torch

    from hookcore.backends.torch import Trainer

    batch = tuple(torch.tensor(it).to(torch_device()) for it in (TOKENS[:, :-1], TOKENS[:, 1:]))
    automatic = {AUTOMATIC: with_hookcore(Trainer, *torch_parts(), "auto")}
    return batch, torch_plain(*torch_parts()), with_hookcore(Trainer, *torch_parts()), automatic


def on_paddle():
    import paddle
    from paddle import nn

    from hookcore.backends.paddle import Trainer

    def loss_fn(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def make():
        paddle.seed(0)
        blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0) for _ in range(2)]
        model = nn.Sequential(nn.Embedding(256, 128), *blocks, nn.Linear(128, 256))
        return model, paddle.optimizer.AdamW(RATE, parameters=model.parameters())

    model, optimizer = make()
    parameters = model.parameters()
    averages, share = [it.detach().clone() for it in parameters], paddle.full([], 1 - DECAY)

    def plain(batches):
        with reporter() as write:
            for step, batch in enumerate(batches, 1):
                optimizer.set_lr(rate_at(step))
                loss = loss_fn(model, batch)
                loss.backward()
                nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                optimizer.clear_grad()
                with paddle.no_grad():
                    for average, parameter in zip(averages, parameters, strict=True):
                        average.lerp_(parameter, share)
                write(step, loss)

    batch = paddle.to_tensor(TOKENS[:, :-1]), paddle.to_tensor(TOKENS[:, 1:])
    automatic = {AUTOMATIC: with_hookcore(Trainer, *make(), loss_fn, "auto")}
    return batch, plain, with_hookcore(Trainer, *make(), loss_fn), automatic


def on_jax():
    import jax
    import optax
    from flax import nnx

    from hookcore.backends.jax import Trainer

    # Otherwise one loop's step would still be running in the other's turn.
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.attend = nnx.MultiHeadAttention(4, 128, decode=False, keep_rngs=False, rngs=rngs)
            self.up, self.down = nnx.Linear(128, 512, rngs=rngs), nnx.Linear(512, 128, rngs=rngs)
            self.first, self.second = nnx.LayerNorm(128, rngs=rngs), nnx.LayerNorm(128, rngs=rngs)

        def __call__(self, x):
            x = self.first(x + self.attend(x))
            return self.second(x + self.down(nnx.relu(self.up(x))))

    def make():
        rngs = nnx.Rngs(0)
        ends = nnx.Embed(256, 128, rngs=rngs), nnx.Linear(128, 256, rngs=rngs)
        return nnx.Sequential(ends[0], Block(rngs), Block(rngs), ends[1])

    def loss_fn(model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    warming = optax.linear_schedule(RATE / WARMUP, RATE, WARMUP - 1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(warming))

    def update(merge, params, state, batch):
        loss, gradients = jax.value_and_grad(lambda it: loss_fn(merge(it), batch))(params)
        updates, optimizer_state = optimizer.update(gradients, state[0], params)
        params = optax.apply_updates(params, updates)
        return (
            params,
            (optimizer_state, optax.incremental_update(params, state[1], 1 - DECAY)),
            loss,
        )

    params = nnx.state(make())
    jitted, leaves = flat_step(make(), (optimizer.init(params), params), update)

    def plain(batches):
        with reporter() as write:
            for step, batch in enumerate(batches, 1):
                leaves[:], loss = jitted(leaves, batch)
                write(step, loss)

    def update_without_ema(merge, params, state, batch):
        params, (state, _), loss = update(merge, params, (state, params), batch)
        return params, state, loss

    apart, own = flat_step(make(), optimizer.init(params), update_without_ema)
    averages = [leaf.copy() for leaf in jax.tree.leaves(params)]
    blend = jax.jit(
        lambda old, new: optax.incremental_update(new, old, 1 - DECAY), donate_argnums=0
    )

    def with_ema_apart(batches):
        """As any hook must do it, since the average is not part of the step."""
        with reporter() as write:
            for step, batch in enumerate(batches, 1):
                own[:], loss = apart(own, batch)
                averages[:] = blend(averages, own[: len(averages)])
                write(step, loss)

    batch = jax.numpy.array(TOKENS[:, :-1]), jax.numpy.array(TOKENS[:, 1:])
    hookcore = with_hookcore(Trainer, make(), optax.adamw(RATE), loss_fn)
    automatic = with_hookcore(Trainer, make(), optax.adamw(RATE), loss_fn, "auto")
    others = {"plain loop, EMA in its own call": with_ema_apart, AUTOMATIC: automatic}
    return batch, plain, hookcore, others


def measure(batch, plain, hookcore, others=(), rounds=11, turn=1):
    """The loops take turns of `turn` iterations; a round is from one report to the next."""
    loops = {"plain loop": plain, "hookcore": hookcore, **dict(others)}
    quiet()
    return take_turns(loops, batch, turn, rounds, REPORT_EVERY // turn)


if __name__ == "__main__":
    pace = {"rounds": 5, "turn": REPORT_EVERY} if "device" in sys.argv else {}
    if not pace:
        one_core()
    results = measure(*globals()[f"on_{sys.argv[1]}"](), **pace)
    show(f"The transformer on {sys.argv[1]}", results, "ms", digits=3)
