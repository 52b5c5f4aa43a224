"""Runs the scenarios through Lightning's Trainer, with `HookCallback`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sized
from functools import cached_property
from typing import Any

from hookcore._data.sources import unwrapped
from hookcore._run.run import run_of
from hookcore.backends.torch.lightning import HookCallback
from hookcore.conformance._kit import NotTested
from hookcore.conformance.kits.hosts.script import Script
from hookcore.conformance.kits.hosts.torch_host_kit import (
    TorchHostKit,
    adopt,
    quietly,
    scheduler_of,
)

# isort: split
import lightning  # after the callback, whose error for a missing host says how to install it
from lightning.pytorch.plugins.environments import TorchElasticEnvironment


class _Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, script: Script) -> None:
        super().__init__()
        adopt(self, script)
        self.script = script
        self.predict_batch: Any = None

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.script.network(*arguments, **options)

    def training_step(self, batch: Any) -> Any:
        return self.script.outputs_on(batch, "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self.script.outputs_on(batch, "val")

    def predict_step(self, batch: Any) -> Any:
        return self.predict_batch(batch)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return run_of(self.script.plain).state.engine.tensors.to_device(batch)

    def configure_optimizers(self) -> Any:
        schedule = {"scheduler": scheduler_of(self.script), "interval": "step"}
        return [self.script.given_optimizer], [schedule]


class _LightningScript(Script):
    @cached_property
    def module(self) -> _Module:
        return _Module(self)

    def _host(self, **options: Any) -> Any:
        if self.callback is None:
            self.callback = HookCallback(self.given_hooks, **self.callback_options)
        if self.plain.world_size > 1:
            options |= {"strategy": "ddp_find_unused_parameters_true", "devices": 2}
            options |= {"plugins": [TorchElasticEnvironment()]}
        return lightning.Trainer(
            accelerator="cpu",
            precision="bf16-mixed" if self.given_precision == "bf16" else 32,
            callbacks=[self.callback],
            default_root_dir=self.plain.broadcast(self.checkpoint_folder.parent),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **options,
        )

    @quietly()
    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, resume: Any) -> None:
        host = self._host(
            max_epochs=epochs or -1,
            max_steps=iters or -1,
            accumulate_grad_batches=self.update_options.accumulate,
            gradient_clip_val=self.update_options.clip_norm,
            check_val_every_n_epoch=1 if self.evaluates_epochs else sys.maxsize,
            limit_val_batches=0 if val is None else None,
        )
        is_sized = isinstance(unwrapped(train), Sized)
        if resume is not None and not is_sized:
            raise NotTested("Lightning resumes a stream only through a StatefulDataLoader.")
        data = self.callback.wrap(train) if is_sized else self.share_of(train)
        host.fit(self.module, data, self.share_of(val), ckpt_path=resume)

    @quietly()
    def evaluate_in_host(self, data: Any, name: str) -> None:
        sets = data if isinstance(data, Mapping) else {name: data}
        self._host().validate(self.module, self.share_of(sets), verbose=False)

    @quietly()
    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> None:
        self.module.predict_batch = fn
        self._host().predict(self.module, self.share_of(data), return_predictions=False)


class LightningKit(TorchHostKit):
    name = "lightning"
    script = _LightningScript
