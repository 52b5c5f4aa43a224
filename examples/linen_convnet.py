"""A flax.linen convolutional network with BatchNorm, trained by hookcore and by a plain loop.

The two end with the same weights and running statistics.

python examples/linen_convnet.py
"""

import jax
import numpy as np
import optax
from digits import load_data
from flax import linen as nn

from hookcore.backends.jax import Trainer


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(-1, 8, 8, 1)
        for width in (16, 32):
            x = nn.Conv(width, (3, 3), padding="VALID", use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def loss_fn(params, batch, state, train):
    x, y = batch
    variables = {"params": params, "batch_stats": state}
    logits, new = ConvNet().apply(variables, x, train, mutable=["batch_stats"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return {"loss": loss, "acc": (logits.argmax(1) == y).mean(), "state": new["batch_stats"]}


def plain_loop(params, state, optimizer, batches):
    @jax.jit
    def step(params, state, moments, batch):
        def objective(params):
            outputs = loss_fn(params, batch, state, train=True)
            return outputs["loss"], outputs["state"]

        gradients, state = jax.grad(objective, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), state, moments

    moments = optimizer.init(params)
    for batch in batches:
        params, state, moments = step(params, state, moments, batch)
    return params, state


def main(epochs=5):
    """Return the accuracy, and the largest difference from the plain loop's arrays."""
    train, held_out = load_data()
    batches = list(train)[:-1]  # a list, so that both loops see one order; and all of one size
    variables = jax.jit(ConvNet().init, static_argnums=2)(jax.random.key(0), batches[0][0], False)
    params, state = variables["params"], variables["batch_stats"]
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, epochs * len(batches)))

    trainer = Trainer(params, optimizer, loss_fn, state=state)
    history = trainer.fit(batches, held_out, max_epochs=epochs)

    plain = plain_loop(params, state, optimizer, batches * epochs)
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max(), (trainer.model, trainer.state), plain)
    return history["val/acc"][-1], max(jax.tree.leaves(gaps))


if __name__ == "__main__":
    print("Accuracy {:.3f}; at most {:.1e} from the plain loop.".format(*main()))
