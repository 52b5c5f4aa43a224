"""Runs the scenarios through Lightning's Trainer, with `HookCallback`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, ClassVar

from hookcore import BaseTrainer, UnsupportedError
from hookcore.backends.torch.lightning import HookCallback
from hookcore.conformance.kits.hosts._hosted import OWN_DATA, OWN_WEIGHTS, HostKit, KitTrainer

# isort: split
import lightning  # after the bridge, whose error for a missing host says how to install it


class _Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, owner: KitTrainer, predict: Callable[[Any], Any] | None = None) -> None:
        super().__init__()
        self.model, self._owner, self._predict = owner.model, owner, predict

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return self._owner.hosted.tensors.to_device(batch)

    def training_step(self, batch: Any) -> Any:
        return self._owner.outputs_on(self._owner.hosted.tensors.to_device(batch), "train")

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._owner.outputs_on(batch, "val")

    def predict_step(self, batch: Any) -> Any:
        return self._predict and self._predict(batch)

    def configure_optimizers(self) -> Any:
        return self._owner.optimizer


class _Batches:
    """Lightning would take a list for several loaders."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(self._data)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self._data)


def _loaders(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: _Batches(it) for name, it in data.items()}
    return None if data is None else _Batches(data)


class _Callback(HookCallback):
    """Uses a trainer that exists already, because scenarios hold one before they call `fit`."""

    def __init__(self, trainer: KitTrainer) -> None:
        super().__init__()
        self._own = trainer

    def _trainer_for(self, host: Any, optimizers: list[Any] | None) -> KitTrainer:
        return self._own


class _LightningTrainer(KitTrainer):
    _callback: _Callback | None = None

    def _host(self, **options: Any) -> Any:
        self._callback = self._callback or _Callback(self)
        return lightning.Trainer(
            accelerator="cpu",
            callbacks=[self._callback],
            default_root_dir=self.checkpoint_folder.parent,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **options,
        )

    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, path: Any) -> None:
        host = self._host(
            max_epochs=epochs or -1,
            max_steps=iters or -1,
            accumulate_grad_batches=self.update_options.accumulate,
            gradient_clip_val=self.update_options.clip_norm,
            check_val_every_n_epoch=1 if self.host_evaluates else sys.maxsize,
            limit_val_batches=0 if val is None else None,
        )
        assert self._callback is not None
        if path is not None and not isinstance(train, Sized):
            raise UnsupportedError(OWN_DATA)
        data = self._callback.wrap(train) if isinstance(train, Sized) else _Batches(train)
        host.fit(_Module(self), data, _loaders(val), ckpt_path=path, weights_only=True)

    def evaluate_in_host(self, data: Any, name: str) -> None:
        sets = data if isinstance(data, Mapping) else {name: data}
        self._host().validate(_Module(self), _loaders(sets), verbose=False)

    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> None:
        self._host().predict(_Module(self, fn), _loaders(data), return_predictions=False)


class LightningKit(HostKit):
    name = "lightning"
    out_of_scope: ClassVar[Mapping[str, str]] = {
        **HostKit.out_of_scope,
        "updates.a_short_last_window_*": OWN_WEIGHTS,
        "working_ahead.fused_iterations_*": OWN_DATA,  # it reads a stream one batch ahead
    }

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer:
        return _LightningTrainer(model, optimizer, loss_fn, **options)
