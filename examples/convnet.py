"""A convolutional network with BatchNorm, augmentation in loader workers and EMA.

Its hooks come from convnet.yaml. Kill it and start it again, and it goes on exactly.

python examples/convnet.py paddle --work-dir runs/convnet
"""

import argparse
from pathlib import Path

import numpy as np
from digits import load_data

from hookcore import build_hooks


def augmented(image, random=np.random):
    shifted = np.roll(image, random.choice([-1, 0, 0, 1], 2), (0, 1))
    return (shifted + random.normal(0, 0.05, image.shape)).astype(np.float32)


class Augmented:
    """Draws from NumPy's global generator, which hookcore seeds in the workers for each batch."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        image, label = self.samples[index]
        return augmented(image), label


def on_torch(samples):
    import torch
    from torch import nn

    from hookcore.backends.torch import Trainer

    def loss_fn(model, batch):
        logits = model(batch[0].reshape(-1, 1, 8, 8))
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, batch[1]), "acc": accuracy}

    torch.manual_seed(0)
    first = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()]
    second = [nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()]
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 10))
    loader = torch.utils.data.DataLoader(Augmented(samples), 32, shuffle=True, num_workers=2)
    return Trainer, model, torch.optim.AdamW(model.parameters(), 5e-3), loss_fn, loader


def on_paddle(samples):
    import paddle
    from paddle import nn

    from hookcore.backends.paddle import Trainer

    def loss_fn(model, batch):
        logits = model(batch[0].reshape([-1, 1, 8, 8]))
        accuracy = (logits.argmax(1) == batch[1]).astype("float32").mean()
        return {"loss": nn.functional.cross_entropy(logits, batch[1]), "acc": accuracy}

    paddle.seed(0)
    first = [nn.Conv2D(1, 16, 3), nn.BatchNorm2D(16), nn.ReLU()]
    second = [nn.Conv2D(16, 32, 3), nn.BatchNorm2D(32), nn.ReLU()]
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 10))
    loader = paddle.io.DataLoader(Augmented(samples), batch_size=32, shuffle=True, num_workers=2)
    optimizer = paddle.optimizer.AdamW(5e-3, parameters=model.parameters())
    return Trainer, model, optimizer, loss_fn, loader


def on_jax(samples):
    import grain
    import optax
    from flax import nnx

    from hookcore.backends.jax import Trainer

    def loss_fn(model, batch):
        logits = model(batch[0].reshape(-1, 8, 8, 1))
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
        return {"loss": loss, "acc": (logits.argmax(1) == batch[1]).mean()}

    def block(inputs, outputs):
        conv = nnx.Conv(inputs, outputs, (3, 3), padding="VALID", rngs=rngs)
        return conv, nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs), nnx.relu

    rngs = nnx.Rngs(0)
    head = [lambda x: x.reshape(len(x), -1), nnx.Linear(512, 10, rngs=rngs)]
    model = nnx.Sequential(*block(1, 16), *block(16, 32), *head)
    stream = grain.MapDataset.source(samples).seed(0).shuffle().repeat()
    stream = stream.random_map(lambda sample, random: (augmented(sample[0], random), sample[1]))
    loader = stream.batch(32).to_iter_dataset(grain.ReadOptions(2, prefetch_buffer_size=4))
    return Trainer, model, optax.adamw(5e-3), loss_fn, loader


BACKENDS = {"torch": on_torch, "paddle": on_paddle, "jax": on_jax}


def main(backend, work_dir, iters=400):
    train_data, val_data = load_data()
    images, labels = train_data.arrays
    *parts, loader = BACKENDS[backend](list(zip(images.reshape(-1, 8, 8), labels, strict=True)))
    trainer_class, model, optimizer, loss_fn = parts
    hooks = build_hooks(Path(__file__).with_suffix(".yaml"))
    trainer = trainer_class(model, optimizer, loss_fn, hooks=hooks, work_dir=work_dir, seed=0)
    accuracy = trainer.fit(loader, val_data, max_iters=iters)["val/acc"][-1]
    print(f"{backend}: the average of the weights gets {accuracy:.1%} of held-out images right")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("--work-dir", required=True)
    main(**vars(parser.parse_args()))
