"""What a bridge adds to its host's iteration when no hook is due, on the job of small.py.

Each host also runs twice alone: the second shows what the method cannot tell apart. With the
argument `calls`, it counts the calls of an iteration instead, which no load on the machine changes.
"""

import cProfile
import logging
import pstats
import sys
import tempfile
from functools import partial

import lightning
import torch
import transformers
from small import X, Y
from timing import one_core, quiet, show, take_turns
from torch import nn

from hookcore.backends.torch import lightning as for_lightning
from hookcore.backends.torch import transformers as for_transformers
from hookcore.hooks import EvalHook

BATCH = {"x": torch.tensor(X), "labels": torch.tensor(Y)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)


class Ready(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset


def in_lightning(batches, hooks=None, *, empty=False):
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    callbacks = [] if hooks is None else [for_lightning.HookCallback(hooks)]
    callbacks += [lightning.Callback()] if empty else []
    options = dict.fromkeys(off, False)
    lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, **options).fit(
        Lit(), batches
    )


def in_transformers(batches, hooks=None, *, empty=False):
    net = Net()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        optimizers = torch.optim.Adam(net.parameters(), 1e-4), None
        host = Ready(net, arguments, train_dataset=batches, optimizers=optimizers)
        host.remove_callback(transformers.PrinterCallback)
        host.accelerator.free_memory = list  # its garbage collection outlasts a turn
        if empty:
            host.add_callback(transformers.TrainerCallback())
        if hooks is not None:
            for_transformers.HookCallback(hooks).attach(host)
        host.train()


class Repeated:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter([BATCH] * self.count)


def calls_in_an_iteration(loop):
    def total(count):
        with cProfile.Profile() as profile:
            loop(Repeated(count))
        return pstats.Stats(profile).total_calls

    total(1)
    return (total(300) - total(100)) / 200


if __name__ == "__main__":
    quiet()
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(package).setLevel(logging.ERROR)
    for host, loop in {"Lightning": in_lightning, "transformers": in_transformers}.items():
        bridged = partial(loop, hooks=[EvalHook(10**9)])
        if sys.argv[1:] == ["calls"]:
            alone, both = map(calls_in_an_iteration, (loop, bridged))
            print(f"{host}: {alone:.0f} calls alone, and {both - alone:.0f} more with HookCallback")
            continue
        one_core()
        loops = {host: loop, f"{host} again": loop, "with HookCallback": bridged}
        loops["with an empty callback of its own"] = partial(loop, empty=True)
        show(f"One iteration in {host}", take_turns(loops, BATCH, 16, 11, 64), digits=3)
