"""Runs the scenarios through transformers' Trainer, with `HookCallback`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any, ClassVar

from hookcore import BaseTrainer, UnsupportedError
from hookcore._run.run import run_of
from hookcore.backends.torch.transformers import HookCallback
from hookcore.conformance.kits.hosts._hosted import (
    OWN_DATA,
    OWN_FILES,
    OWN_MODES,
    HostKit,
    KitTrainer,
)

# isort: split
import transformers  # after the bridge, whose error for a missing host says how to install it


class _Batches:
    """A scenario's batches, as tensors."""

    def __init__(self, owner: KitTrainer, data: Any, first: int = 0) -> None:
        self.owner, self.data, self._first = owner, data, first

    def set_epoch(self, epoch: int) -> None:
        getattr(self.data, "set_epoch", int)(epoch)

    def __iter__(self) -> Iterator[Any]:
        return map(self.owner.hosted.tensors.to_device, islice(self.data, self._first, None))

    def __len__(self) -> int:
        return len(self.data)


class _NoSchedule:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def step(self) -> None:
        return None

    def get_last_lr(self) -> list[float]:
        return [it["lr"] for it in self._optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


class _Host(transformers.Trainer):  # type: ignore[misc]
    """Takes batches that are ready, of any form, and a scenario's functions."""

    owner: KitTrainer
    predict_batch: Callable[[Any], Any] | None = None

    def get_train_dataloader(self) -> Any:
        return self.train_dataset

    def get_resumed_dataloader(self, dataloader: _Batches, num_batches: int) -> Any:
        return _Batches(self.owner, dataloader.data, num_batches)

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
        batch = self.owner.hosted.tensors.to_device(inputs)
        outputs = self.owner.outputs_on(batch, self.owner.mode)
        return (outputs.get("loss"), outputs) if return_outputs else outputs["loss"]

    def prediction_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
        with self.owner.hosted.weights.without_gradients():
            if self.predict_batch is not None:
                return None, self.predict_batch(inputs), None
            self.compute_loss(model, inputs, return_outputs=True)
        return None, None, None


class _Callback(HookCallback):
    """Uses a trainer that exists already, because scenarios hold one before they call `fit`."""

    def __init__(self, trainer: KitTrainer) -> None:
        super().__init__()
        self._own = trainer

    def _trainer_for(self, optimizer: Any) -> KitTrainer:
        return self._own


class _TransformersTrainer(KitTrainer):
    def _sets(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            return {name: _Batches(self, it) for name, it in data.items()}
        return None if data is None else _Batches(self, data)

    def _host(self, train: Any = None, val: Any = None, **options: Any) -> Any:
        self.wants_all_outputs = True
        with run_of(self).state.random.forked():  # the host seeds as it is built
            arguments = transformers.TrainingArguments(
                str(self.checkpoint_folder),
                use_cpu=True,
                report_to="none",
                disable_tqdm=True,
                save_strategy="no",
                logging_strategy="no",
                **options,
            )
            host = _Host(
                self.model,
                arguments,
                train_dataset=self._sets(train),
                eval_dataset=self._sets(val),
                optimizers=(self.optimizer, self.optimizer and _NoSchedule(self.optimizer)),
            )
        host.owner = self
        host.accelerator.free_memory = list  # a full garbage collection outlasts most scenarios
        host.remove_callback(transformers.PrinterCallback)
        _Callback(self).attach(host)
        return host

    def fit_in_host(self, train: Any, val: Any, epochs: Any, iters: Any, path: Any) -> None:
        if not isinstance(train, Sized):
            raise UnsupportedError(OWN_DATA)
        window = self.update_options.accumulate
        is_by_epochs = epochs and (not iters or epochs * -(-len(train) // window) <= iters)
        self._host(
            train,
            val,
            num_train_epochs=epochs or 1,
            max_steps=-1 if is_by_epochs else iters,
            gradient_accumulation_steps=window,
            max_grad_norm=self.update_options.clip_norm or 0.0,
            eval_strategy="epoch" if self.host_evaluates and val is not None else "no",
        ).train(resume_from_checkpoint=path and str(path))

    def evaluate_in_host(self, data: Any, name: str) -> None:
        self._host().evaluate(self._sets(data if isinstance(data, Mapping) else {name: data}))

    def predict_in_host(self, data: Any, fn: Callable[[Any], Any]) -> None:
        host = self._host(eval_do_concat_batches=False)
        host.predict_batch = fn
        host.predict(self._sets(data))


class TransformersKit(HostKit):
    name = "transformers"
    out_of_scope: ClassVar[Mapping[str, str]] = {
        **HostKit.out_of_scope,
        "experiments.a_schedule_keeps_its_place_*": OWN_DATA,
        "loaders.a_native_loader*": OWN_DATA,
        "loaders.changed_data_*": OWN_DATA,
        "loaders.skipped_samples_*": OWN_DATA,
        "fine_tuning.a_hooks_files_*": OWN_FILES,
    }

    def trainer(self, model: Any, optimizer: Any, loss_fn: Any, **options: Any) -> BaseTrainer:
        return _TransformersTrainer(model, optimizer, loss_fn, **options)

    def freeze_batchnorm(self, model: Any) -> None:
        raise UnsupportedError(OWN_MODES)
