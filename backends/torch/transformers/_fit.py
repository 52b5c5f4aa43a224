"""One call of `train` of transformers' Trainer, told to a `Driver`.

A callback sees no batch, no loss and no unclipped gradient. So for the length of the call this
wraps a few of the Trainer's methods.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from hookcore.backends.torch._hosts.bridge import has_tensor_rate, patched
from hookcore.backends.torch._hosts.hosted import HostedTrainer
from hookcore.backends.torch.transformers import _private as private
from hookcore.backends.torch.transformers._passes import (
    TransformersPasses,
    length_of,
    named_outputs,
    pass_name,
)

STATE_FILE = "hookcore.pt"


def state_in(folder: str) -> Any:
    """The hooks' state in one of the host's checkpoints, if it has that."""
    file = Path(folder, STATE_FILE)
    return torch.load(file, map_location="cpu", weights_only=True) if file.exists() else None


class TransformersFit(TransformersPasses):
    def __init__(self, trainer: HostedTrainer, host: Any, call: dict[str, Any]) -> None:
        """`call` has the arguments of the host's training loop."""
        super().__init__(trainer, host)
        self._call, self._act = call, getattr(host, private.ACT)
        self._window: list[Any] = []
        self._items: Any = None
        self._done = 0
        self._plain: tuple[Any, int] | None = None
        """The iteration's loss and samples, if it has nothing else to record."""
        self._rates, self._clock = trainer.rates, trainer.clock
        # A rate that is a tensor changes in place, so it is noted within the step.
        self._optimizer = None if has_tensor_rate(trainer.optimizer) else trainer.optimizer
        self._in_epoch = self._is_after_epoch = self._was_due = self._is_sized = False
        self._has_evaluated = False
        self._saved_at: tuple[Any, ...] | None = None
        self._unscaled = self.patches.enter_context(ExitStack())
        self._with_outputs = self.patches.enter_context(ExitStack())

    def begin(self, loader: Any) -> None:
        host, trainer, state = self.host, self.trainer, self.host.state
        trainer.scaler, trainer.hosted.weights.training_modes = host.accelerator.scaler, {}
        trainer.hosted.weights.note_wrapper(host.model_wrapped)
        trainer.precision = "bf16" if host.args.bf16 else "fp16" if host.args.fp16 else "fp32"
        length = length_of(loader)
        per_epoch = length and -(-length // host.args.gradient_accumulation_steps)
        epochs, within = (
            divmod(state.global_step, per_epoch) if per_epoch else (0, state.global_step)
        )
        folder = self._call.get("resume_from_checkpoint")
        if (saved := None if folder is None else state_in(folder)) is not None:
            self._was_due, self._saved_at = saved["evaluation is due"], saved["place"]
        self._wrap_the_host()
        if saved is not None and not within:
            # The host would load it only after the hooks and an owed evaluation had drawn.
            getattr(host, private.LOAD_RANDOM_STATE)(folder)
            self.patches.enter_context(patched(host, private.LOAD_RANDOM_STATE, lambda _: _nothing))
        self.open_fit(
            saved,
            (state.global_step, epochs, within),
            self._val_data(),
            max_epochs=state.num_train_epochs if per_epoch and host.args.max_steps <= 0 else None,
            max_iters=state.max_steps,
            iters_per_epoch=per_epoch or None,
            before_update=True,
            before_checkpoint=True,
        )
        self._clock, self._is_sized = trainer.clock, bool(per_epoch)
        if trainer.scaler is not None or self._optimizer is None:
            self.surround_step(host.optimizer, "step")
        self._in_epoch = trainer.finished_epochs == trainer.epoch and trainer.step > 0
        trainer.owes_evaluation |= self._was_due
        self.settle()
        self._was_due = False

    def _val_data(self) -> Any:
        """Loaders, which a hook can evaluate by itself."""
        sets, loader_of = self.host.eval_dataset, self.host.get_eval_dataloader
        if isinstance(sets, Mapping):
            return {pass_name(f"eval_{name}"): loader_of(name) for name in sets}
        return None if sets is None else loader_of()

    def _wrap_the_host(self) -> None:
        host = self.host
        wrappers: dict[str, Callable[..., Any]] = {
            "get_batch_samples": self._fetch,
            "training_step": self._train_on,
            private.ACT: self._after_step,
            private.SAVE: self._save_checkpoint,
        }
        # A subclass's compute_loss need not support return_outputs in training.
        is_stock = getattr(host.compute_loss, "__module__", "") == "transformers.trainer"
        if is_stock or self.trainer.wants_all_outputs:
            self._with_outputs.enter_context(
                patched(host, "compute_loss", partial(partial, self._compute_loss))
            )
        for name, wrapper in wrappers.items():
            self.patches.enter_context(patched(host, name, partial(partial, wrapper)))
        for name, method in {"begin": self._begin_epoch, "end": self._after_epoch}.items():
            wrap = partial(partial, _then, method)
            self.patches.enter_context(patched(host.callback_handler, f"on_epoch_{name}", wrap))

    # Epochs and iterations

    def _begin_epoch(self) -> None:
        self._is_after_epoch = False
        if not self._in_epoch and not self.run.is_over:
            self._in_epoch, self.trainer.rates.used = True, None
            self.run.begin_epoch()

    def _fetch(self, fetch: Any, *arguments: Any) -> tuple[list[Any], Any]:
        if self.run.is_over:  # the host looks for a stop only after a step
            return [], None
        started = perf_counter()
        window, self._items = fetched = fetch(*arguments)
        self._window = window.copy()
        self._clock.data_seconds += perf_counter() - started
        return fetched  # type: ignore[no-any-return]

    def _compute_loss(self, compute: Any, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        if more or "return_outputs" in named or self.trainer.mode != "train":
            return compute(model, inputs, *more, **named)
        wants_all = self.trainer.wants_all_outputs
        given = dict(inputs) if wants_all and isinstance(inputs, dict) else None
        result = compute(model, inputs, return_outputs=True, **named)
        # Logits that nobody wants must not outlive the forward pass.
        self._outputs = {
            name: it.detach() if isinstance(it, torch.Tensor) else it
            for name, it in named_outputs(result, given).items()
            if wants_all or getattr(it, "ndim", None) == 0
        }
        self._outputs.pop("loss", None)
        if not (wants_all or self._outputs):  # a model that gives nothing else is not asked again
            self._with_outputs.close()
        return result[0] if isinstance(result, tuple) else result

    def _train_on(self, step: Any, model: Any, inputs: Any, items: Any = None) -> Any:
        """Each call here costs a small model a quarter of a percent, so there are few."""
        rates = self._rates
        if not self.in_iter:
            self.in_iter, self._done, rates.used = True, 0, None
            self.run.begin_iter(batches=self._window)
            if self.may_edit_batches:
                self._window = self.trainer.batches
                if self._items is not None:
                    self._items = private.items_in(self.host, self._window)
        batch, count = self._window[self._done], len(self._window)
        loss, samples = step(model, batch, self._items), int(self.samples_in(batch))
        self._done += 1
        if count == 1 and self._items is None and not (self._outputs or loss.ndim):
            self._plain = (loss, samples) if type(samples) is int else None
        if self._plain is None or self.shows_gradients:
            self._record(loss, samples)
        if self._done == count:
            if self.shows_gradients:
                self._show_gradients()
            if self._optimizer is not None:
                rates.used = [it.get("lr") for it in self._optimizer.param_groups]
            if rates.factors and not self.surrounds_step:
                self.surround_step(self.host.optimizer, "step")
        return loss

    def _record(self, share: Any, samples: int) -> None:
        """The host returns a batch's share of the update's loss."""
        count, self._plain = len(self._window), None
        outputs, self._outputs = {**self._outputs, "loss": share * count}, {}
        if self._items is not None:  # then the shares go by the labels that count
            ranks = self.trainer.world_size if self.host.args.average_tokens_across_devices else 1
            outputs["weight"] = torch.as_tensor(self._items).reshape(-1)[0] / (count * ranks)
        self.run.record(outputs, samples=samples)

    def _show_gradients(self) -> None:
        if self.trainer.scaler is not None:  # the host must not unscale them again as it clips
            accelerator = self.host.accelerator
            accelerator.unscale_gradients()
            self._unscaled.enter_context(
                patched(accelerator, "unscale_gradients", lambda _: _nothing)
            )
        self.before_update()

    # Between iterations

    def _end_epoch(self) -> None:
        self._in_epoch = False
        self.run.end_epoch(boundary=False)

    def _after_epoch(self) -> None:
        control, trainer, self._is_after_epoch = self.host.control, self.trainer, True
        if self._in_epoch and not control.should_training_stop:
            self._end_epoch()
        # A stop has had its evaluation, and a pause within an epoch is to have none.
        is_paused = trainer.is_paused and self._in_epoch
        if self.run.is_over and (trainer.evaluated_at == trainer.step or is_paused):
            control.should_evaluate = False
        if self.run.is_over and trainer.step == trainer.resume_step:
            control.should_evaluate = control.should_save = False

    def _after_step(self, act: Any, *arguments: Any, **options: Any) -> None:
        control, is_due = self.host.control, True
        if self.in_iter:
            self.in_iter = False
            if self._plain is None:
                self._unscaled.close()
                self.run.end_iter(boundary=False)
            else:
                is_due, self._plain = self.run.end_plain_iter(*self._plain), None
            # Our epoch ends with its last iteration, so that an evaluation of that step follows it.
            if self._is_sized and not self.host.state.epoch % 1:
                self._end_epoch()
        is_due = is_due or control.should_evaluate or control.should_save
        act(*arguments, **options)
        if not self._is_after_epoch:
            # Otherwise the host's evaluation and checkpoint of the epoch are still to come.
            is_left = control.should_training_stop or control.should_epoch_stop
            if (is_due or self.trainer.unsent) and self._in_epoch and not is_left:
                self.boundary()
            return
        if control.should_training_stop or not self.run.boundary():
            self.end()  # now, before the host loads its best weights
        else:
            self.boundary()

    def pass_within(self, loop: Callable[[], Any], loader: Any, prefix: str, mode: str) -> Any:
        trainer = self.trainer
        # eval_on_start would show the monitors a resumed step for the second time.
        is_repeated = trainer.step == trainer.resume_step == trainer.evaluated_at
        if self.in_iter or self.in_pass or (is_repeated and not self._has_evaluated):
            return loop()
        if mode == "val" and prefix.partition("_")[0] == "eval":
            self._has_evaluated = True
            self.note_evaluation()
        return self.run_pass(loop, loader, prefix, mode)

    def end(self) -> None:
        state = self.host.state
        if self.is_open:
            if not self.run.is_over and state.global_step < state.max_steps:
                self.trainer.request_stop("transformers' Trainer was told to stop")
            self.close()
            self.stop_host()

    def is_hosts_evaluation_due(self) -> bool:
        return self._was_due

    def evaluate_in_host(self) -> None:
        self._serve(should_evaluate=True, should_save=False)
        state = self.host.state
        # A best score without a checkpoint would keep all later ones from being the best.
        if state.best_global_step == state.global_step and self.host.args.save_strategy != "best":
            self.trainer.request_checkpoint()

    def save_in_host(self) -> None:
        if self._saved_at != self._place():
            self._serve(should_evaluate=False, should_save=True)

    def _serve(self, **flags: bool) -> None:
        vars(self.host.control).update(flags, should_log=False)
        private.act(self.host, self._act, self._call)

    def stop_host(self) -> None:
        self.host.control.should_training_stop = True

    def _place(self) -> tuple[Any, ...]:
        return self.trainer.step, self.trainer.finished_epochs, self.trainer.evaluated_at

    def _save_checkpoint(self, save: Any, model: Any, trial: Any, *more: Any, **named: Any) -> None:
        """Ours first: the host's last file marks a folder as whole, and then it may upload it."""
        host, trainer = self.host, self.trainer
        folder = private.checkpoint_folder(host, trial)
        is_due = (
            not (self._in_epoch or self._is_after_epoch or trainer.evaluated_at == trainer.step)
            and host.args.eval_strategy == "epoch"
            and host.args.eval_delay <= (host.state.epoch or 0)
        )
        self._saved_at = self._place()
        state = {**self.state(), "evaluation is due": is_due, "place": self._saved_at}
        if host.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(state, partial_file := folder / f"{STATE_FILE}.partial")
            partial_file.replace(folder / STATE_FILE)
        trainer.barrier()
        self.run.before_checkpoint(folder)
        trainer.barrier()
        save(model, trial, *more, **named)
        trainer.barrier()
        self.run.after_checkpoint(folder)


def _then(method: Callable[[], None], event: Any, *arguments: Any) -> Any:
    control = event(*arguments)
    method()
    return control


def _nothing(*arguments: Any) -> None:
    return None
