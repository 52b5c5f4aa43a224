"""The same job as a user of each host would write it. `hooks=None` runs the host alone."""

import inspect

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from hookcore.backends.torch.lightning import HookCallback as LightningCallback
from hookcore.backends.torch.transformers import HookCallback as TransformersCallback


def accepts(function, argument):
    """The tests also run with the oldest versions of the hosts."""
    return argument in inspect.signature(function).parameters


def samples(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return [{"x": it, "labels": it[:2].sin()} for it in x]


TRAIN, VAL = samples(24, 0), samples(7, 1)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2)
        )

    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": ((logits - labels) ** 2).mean(), "logits": logits}


def optimizer_for(net, kind="adamw"):
    if kind == "sgd":
        return torch.optim.SGD(net.parameters(), 0.1)
    if kind == "groups":
        return torch.optim.SGD([{"params": net.layers[at].parameters()} for at in (0, 3)], 0.1)
    return torch.optim.AdamW(net.parameters(), 0.05, fused=kind == "fused" or None)


SCHEDULERS = {
    "constant": lambda it: torch.optim.lr_scheduler.LambdaLR(it, lambda t: 1.0),
    "lambda": lambda it: torch.optim.lr_scheduler.LambdaLR(it, lambda t: 0.5**t),
    "step": lambda it: torch.optim.lr_scheduler.StepLR(it, 1, 0.5),
}


def module_for(package, net, optimizer, scheduler):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = net.layers

        def training_step(self, batch):
            outputs = net(**batch)
            self.log("train_size", outputs["logits"].detach().abs().mean())
            return outputs["loss"]

        def validation_step(self, batch, index=0, dataloader_idx=0):
            outputs = net(**batch)
            self.log("val_loss", outputs["loss"], batch_size=len(batch["x"]))
            return {"logits": outputs["logits"], "labels": batch["labels"]}

        test_step = validation_step

        def predict_step(self, batch):
            return net.layers(batch["x"])

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Module()


class Job:
    """Batches of 4, so 6 in an epoch, and an evaluation after each."""

    def __init__(self, folder, hooks, *, dropout=0.0, kind="adamw", schedule="constant", **more):
        self.folder, self.net = folder, Net(dropout)
        self.optimizer = optimizer_for(self.net, kind)
        self.scheduler = SCHEDULERS.get(schedule, schedule)(self.optimizer)
        self.callback = None
        if hooks is not None:
            self.callback = self.callback_class(hooks, work_dir=more.pop("work_dir", None))
        self.build(**{"epochs": 2, "accumulate": 1, "clip": None, "shuffle": False, **more})

    @property
    def trainer(self):
        return self.callback.trainer

    def weights(self):
        return {name: it.numpy().copy() for name, it in self.net.state_dict().items()}


class LightningJob(Job):
    callback_class = LightningCallback

    def build(self, epochs, accumulate, clip, shuffle, save_every=None, val=VAL, **more):
        package = more.pop("package", lightning.pytorch)
        self.module = module_for(package, self.net, self.optimizer, self.scheduler)
        self.data = DataLoader(TRAIN, 4, shuffle=shuffle)
        if more.pop("wrap", True) and self.callback:
            self.data = self.callback.wrap(self.data)
        is_several = isinstance(val, dict)
        self.val = (
            {k: DataLoader(it, 4) for k, it in val.items()} if is_several else DataLoader(val, 4)
        )
        callbacks = [*filter(None, [self.callback]), *more.pop("callbacks", [])]
        if save_every:
            when = {} if save_every == "epoch" else {"every_n_train_steps": save_every}
            saver = package.callbacks.ModelCheckpoint
            callbacks.append(saver(self.folder / "checkpoints", "at-{step}", save_top_k=-1, **when))
        self.host = package.Trainer(
            max_epochs=epochs,
            accumulate_grad_batches=accumulate,
            gradient_clip_val=clip,
            accelerator="cpu",
            callbacks=callbacks,
            default_root_dir=self.folder,
            enable_checkpointing=any(
                isinstance(it, package.callbacks.Checkpoint) for it in callbacks
            ),
            enable_progress_bar=False,
            enable_model_summary=False,
            **{"logger": False, **more},
        )

    def fit(self, resume=None):
        safely = {"weights_only": True} if accepts(self.host.fit, "weights_only") else {}
        self.host.fit(self.module, self.data, self.val, ckpt_path=resume, **safely)
        return self

    def evaluate(self):
        return self.host.validate(self.module, self.val, verbose=False)[0]["val_loss"]

    def predict(self):
        return self.host.predict(self.module, self.val)

    def checkpoints(self):
        found = (self.folder / "checkpoints").glob("*.ckpt")
        return dict(sorted((int(it.stem.replace("=", "-").split("-")[-1]), it) for it in found))


class TransformersJob(Job):
    callback_class = TransformersCallback

    def build(self, epochs, accumulate, clip, shuffle, save_every=None, val=VAL, **more):
        callbacks = more.pop("callbacks", [])
        saving = {None: "no", "epoch": "epoch"}.get(save_every, "steps")
        arguments = transformers.TrainingArguments(
            str(self.folder),
            num_train_epochs=epochs,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=accumulate,
            max_grad_norm=clip or 0.0,
            save_strategy=saving,
            save_steps=save_every if saving == "steps" else 500,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            **{"eval_strategy": "epoch", **more},
        )
        self.host = transformers.Trainer(
            self.net,
            arguments,
            train_dataset=TRAIN,
            eval_dataset=val,
            optimizers=(self.optimizer, self.scheduler),
            callbacks=callbacks,
        )
        if not shuffle:
            self.host._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(TRAIN)
        self.host.accelerator.free_memory = list  # its garbage collection outlasts the job
        if self.callback:
            self.callback.attach(self.host)

    def fit(self, resume=None):
        self.host.train(resume_from_checkpoint=resume and str(resume))
        return self

    def evaluate(self):
        return self.host.evaluate()["eval_loss"]

    def predict(self):
        return self.host.predict(VAL)

    def checkpoints(self):
        found = self.folder.glob("checkpoint-*")
        return dict(sorted((int(it.name.split("-")[-1]), it) for it in found))
