"""Runs the scenarios through transformers' Trainer, with `HookCallback`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sized
from functools import cached_property, partial
from importlib import import_module
from itertools import islice
from typing import Any

from hookcore import BaseTrainer, Hook
from hookcore._data.sources import unwrapped
from hookcore._run.run import run_of
from hookcore.backends.torch.transformers import HookCallback
from hookcore.conformance._kit import NotTested
from hookcore.conformance.kits.hosts.script import Script, Share
from hookcore.conformance.kits.hosts.torch_host_kit import (
    TorchHostKit,
    adopt,
    quietly,
    scheduler_of,
)
from hookcore.hosts import patched

# isort: split
import torch
import transformers  # after the callback, whose error for a missing host says how to install it


class _Model(torch.nn.Module):
    def __init__(self, script: Script) -> None:
        super().__init__()
        adopt(self, script)
        self.script = script

    def forward(self, *arguments: Any, step: Any = None, **options: Any) -> Any:
        """A `step` runs in here, and so within the host's DDP and autocast."""
        return step() if step else self.script.network(*arguments, **options)


class _Host(transformers.Trainer):  # type: ignore[misc]
    """Takes batches that are ready, of any form, and a scenario's functions."""

    script: Script
    predict_batch: Callable[[Any], Any] | None = None

    def get_train_dataloader(self) -> Any:
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if isinstance(eval_dataset, str):
            return self.eval_dataset[eval_dataset]
        return self.eval_dataset if eval_dataset is None else eval_dataset

    get_test_dataloader = get_eval_dataloader

    def get_batch_samples(self, batches: Any, count: int, device: Any) -> tuple[list[Any], None]:
        return list(islice(batches, count)), None

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> Any:
        outputs = model(step=partial(self.script.outputs_on, inputs, self.script.trainer.mode))
        return (outputs.get("loss"), outputs) if return_outputs else outputs["loss"]

    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        with torch.no_grad():
            if self.predict_batch is not None:
                return None, self.model(step=partial(self.predict_batch, inputs)), None
            self.compute_loss(self.model, inputs, return_outputs=True)
        return None, None, None


class _TransformersScript(Script):
    @cached_property
    def host(self) -> Any:
        with run_of(self.plain).state.random.forked():  # the host seeds as it is built
            arguments = transformers.TrainingArguments(
                str(self.plain.broadcast(self.checkpoint_folder)),
                use_cpu=True,
                bf16=self.given_precision == "bf16",
                report_to="none",
                disable_tqdm=True,
                save_strategy="no",
                logging_strategy="no",
                eval_do_concat_batches=False,
                gradient_accumulation_steps=self.update_options.accumulate,
                max_grad_norm=self.update_options.clip_norm or 0.0,
                ddp_find_unused_parameters=True,
                ddp_backend="gloo" if self.plain.world_size > 1 else None,
            )
            optimizers = self.given_optimizer, scheduler_of(self)
            host = _Host(_Model(self), arguments, optimizers=optimizers)
        host.script = self
        host.accelerator.free_memory = list  # a full garbage collection outlasts most scenarios
        host.remove_callback(transformers.PrinterCallback)
        hooks = [*self.given_hooks, _AllOutputs()]
        self.callback = HookCallback(hooks, **self.callback_options).attach(host)
        return host

    @quietly()
    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, resume: Any) -> None:
        host = self.host
        host.train_dataset, host.eval_dataset = self.share_of(train), self.share_of(val)
        if epochs and not isinstance(unwrapped(train), Sized):
            raise NotTested("transformers limits a stream by steps alone.")
        per_epoch = epochs and -(-len(host.train_dataset) // self.update_options.accumulate)
        is_by_epochs = epochs and (not iters or epochs * per_epoch <= iters)
        host.args.num_train_epochs, host.args.max_steps = epochs or 1, -1 if is_by_epochs else iters
        host.args.eval_strategy = "epoch" if self.evaluates_epochs and val is not None else "no"
        # accelerate's own skips only into a DataLoader.
        with patched(import_module("transformers.trainer"), "skip_first_batches", Share.after):
            host.train(resume_from_checkpoint=resume and str(resume))

    @quietly()
    def evaluate_in_host(self, data: Any, name: str) -> None:
        self.host.evaluate(self.share_of(data if isinstance(data, Mapping) else {name: data}))

    @quietly()
    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> None:
        with patched(self.host, "predict_batch", fn):
            self.host.predict(self.share_of(data))


class _AllOutputs(Hook):
    """A subclass's `compute_loss` is asked for its outputs only if a hook wants them."""

    def after_init(self, trainer: BaseTrainer) -> None:
        trainer.keep_all_outputs()


def allow_numbered_cpus() -> None:
    """On several CPUs, version 4 resumes with `map_location="cpu:0"`, which torch does not know."""
    torch.serialization.register_package(
        11, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )


class TransformersKit(TorchHostKit):
    name = "transformers"
    script = _TransformersScript

    def join_ranks(self) -> int:
        allow_numbered_cpus()
        return super().join_ranks()
