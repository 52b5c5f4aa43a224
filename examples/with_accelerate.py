"""An ordinary accelerate script, and the same with hooks. Both end with the same weights.

The second logs, evaluates a moving average and saves. Kill it and start it again, and it goes on
exactly. It needs accelerate and scikit-learn.

python examples/with_accelerate.py runs/accelerate
accelerate launch --num_processes 2 examples/with_accelerate.py runs/accelerate
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hookcore.backends.torch import Trainer
from hookcore.hooks import CheckpointHook, ModelEmaHook


def prepare(accelerator):
    set_seed(0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    return accelerator.prepare(
        model,
        optimizer,
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
        DataLoader(TensorDataset(x[:1500], y[:1500]), 32, shuffle=True),
        DataLoader(TensorDataset(x[1500:], y[1500:]), 100),
    )


def loss_fn(model, batch):
    logits = model(batch[0])
    accuracy = (logits.argmax(1) == batch[1]).float().mean()
    return {"loss": nn.functional.cross_entropy(logits, batch[1]), "accuracy": accuracy}


def train_on(batch, accelerator, model, optimizer, scheduler):
    with accelerator.accumulate(model):
        outputs = loss_fn(model, batch)
        accelerator.backward(outputs["loss"])
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return outputs


def plain(accelerator, epochs):
    model, optimizer, scheduler, loader, _ = prepare(accelerator)
    for _ in range(epochs):
        for batch in loader:
            train_on(batch, accelerator, model, optimizer, scheduler)
    return model


def with_hooks(accelerator, epochs, work_dir, hooks=()):
    model, optimizer, scheduler, loader, val_loader = prepare(accelerator)
    hooks = [ModelEmaHook(0.8), CheckpointHook(10), *hooks]
    trainer = Trainer(model, optimizer, None, eval_fn=loss_fn, hooks=hooks, work_dir=work_dir)
    with trainer.drive(val_loader, train_data=loader, max_epochs=epochs) as run:
        while run.begin_epoch():
            while run.next_iter():
                run.end_iter(train_on(trainer.batch, accelerator, model, optimizer, scheduler))
            run.end_epoch()
    return trainer


def main(work_dir, epochs=5, hooks=()):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    wanted = plain(accelerator, epochs).parameters()
    trainer = with_hooks(accelerator, epochs, work_dir, hooks)
    is_same = all(map(torch.equal, trainer.model.parameters(), wanted))
    accuracy = trainer.history["val/accuracy"][-1]
    accelerator.print(f"Accuracy {accuracy:.3f}. The plain script's weights: {is_same}.")
    return accuracy, is_same


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir")
    parser.add_argument("--epochs", type=int, default=5)
    main(**vars(parser.parse_args()))
