"""One call of `train` of transformers' Trainer.

A callback sees no batch, no loss and no unclipped gradient. So for the length of the call this
wraps a few of the Trainer's methods.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from hookcore._contracts.errors import is_pruning
from hookcore._data.random_state import RandomState
from hookcore.backends.torch._hosts.state import loaded_state, stored_state
from hookcore.backends.torch.transformers import _private as private
from hookcore.backends.torch.transformers._batches import Examples, named_outputs
from hookcore.backends.torch.transformers._passes import TransformersHost, pass_name
from hookcore.hosts import Trainers, length_of, patched, wrapped

STATE_FILE = "hookcore.pt"


def state_in(folder: str | None) -> Any:
    """The hooks' state in one of the host's checkpoints, if it has that."""
    if folder is None or not (file := Path(folder, STATE_FILE)).exists():
        return None
    return torch.load(file, map_location="cpu", weights_only=True)


class TransformersFit(TransformersHost):
    def __init__(self, native: Any, trainers: Trainers, call: dict[str, Any]) -> None:
        """`call` has the arguments of the host's training loop."""
        optimizer = native.optimizer
        while type(optimizer).__module__.startswith("accelerate."):
            optimizer = optimizer.optimizer
        super().__init__(native, trainers, optimizer)
        self._call, self._act = call, getattr(native, private.ACT)
        self._window: list[Any] = []
        self._items: Any = None
        self._done = 0
        self._outputs: dict[str, Any] = {}
        self._is_after_epoch = self._is_acting = False
        self.is_saving = self._is_preempted = False
        self._saved_at: tuple[Any, ...] | None = None
        self._unscaled = self.bridge.patches.enter_context(ExitStack())
        self._with_outputs = self.bridge.patches.enter_context(ExitStack())
        self._starting = self.bridge.patches.enter_context(ExitStack())
        self._is_starting_again = False
        self.pruning: Exception | None = None
        """Optuna's error, which waits until the host has loaded its best weights."""

    def begin(self, loader: Any) -> None:
        native, trainer, step = self.native, self.trainer, self.native.state.global_step
        self.scaler = native.accelerator.scaler
        self.bridge.hold_modes({})  # the host sets them before each step
        self.engine.weights.note_wrapper(native.model_wrapped)
        trainer.precision = "bf16" if native.args.bf16 else "fp16" if native.args.fp16 else "fp32"
        limits = self._measure(loader)
        epochs, within = divmod(step, self._per_epoch) if self._per_epoch else (0, step)
        folder = self._call.get("resume_from_checkpoint")
        saved = state_in(folder)
        self._saved_at = saved and saved["place"]
        self._wrap_the_host()
        if saved is not None and not within:
            # The host would load it only after the hooks and an owed evaluation had drawn.
            getattr(native, private.LOAD_RNG_STATE)(folder)
            self.wrap(native, {private.LOAD_RNG_STATE: _nothing})
        self.bridge.open_fit(
            self._val_data(),
            saved=loaded_state(self, saved),
            position=(step, epochs, within),
            before_checkpoint=True,
            **limits,
        )
        self.bridge.settle(is_evaluation_due=saved is not None and saved["evaluation is due"])
        if saved is not None and native.args.eval_on_start:  # which an unbroken run has not here
            self._starting.enter_context(RandomState(self.engine.random).forked())
            self._starting.enter_context(patched(self, "_is_starting_again", True))

    def try_again(self, loader: Any) -> bool:
        """`auto_find_batch_size` starts once more, with smaller batches. False if that takes back
        completed steps: the run is then at its end, and another begins."""
        self._unscaled.close()
        is_same_run: bool = self.native.state.global_step == self.trainer.step
        self.bridge.take_back_iter(**self._measure(loader))
        if not is_same_run:
            self.trainer.request_stop("transformers' Trainer starts again", pause=True)
            self._saved_at = self._place()  # the host's counters are no longer this run's
        return is_same_run

    def _measure(self, loader: Any) -> dict[str, Any]:
        state, arguments, length = self.native.state, self.native.args, length_of(loader)
        self._examples_in = Examples(
            self.native, loader, self.trainer.data_world_size, training=True
        )
        self._per_epoch = length and -(-length // arguments.gradient_accumulation_steps)
        by_epochs = self._per_epoch and arguments.max_steps <= 0
        return {
            "max_epochs": state.num_train_epochs if by_epochs else None,
            "max_iters": state.max_steps,
            "iters_per_epoch": self._per_epoch or None,
        }

    def _val_data(self) -> Any:
        """Loaders, which a hook can evaluate by itself."""
        sets, loader_of = self.native.eval_dataset, self.native.get_eval_dataloader
        if isinstance(sets, Mapping):
            return {pass_name(f"eval_{name}"): loader_of(name) for name in sets}
        return None if sets is None else loader_of()

    def _wrap_the_host(self) -> None:
        native = self.native
        # A subclass's compute_loss need not support return_outputs in training.
        source = getattr(native.compute_loss, "__module__", "")
        if source == "transformers.trainer" or self.bridge.wants_all_outputs:
            wrapper = self._look_first if source.startswith("trl.") else self._compute_loss
            self._with_outputs.enter_context(wrapped(native, "compute_loss", wrapper))
        methods = {
            "get_batch_samples": self._fetch,
            "training_step": self._train_on,
            private.ACT: self._after_step,
            private.SAVE: self._save_checkpoint,
        }
        self.wrap(native, methods)
        events = {
            "on_epoch_begin": self._begin_epoch,
            "on_step_end": partial(_first, self._end_iter),
            "on_epoch_end": partial(_then, self._after_epoch),
        }
        self.wrap(native.callback_handler, events)
        self.listen()
        # DeepSpeed steps its own optimizer, within the backward pass.
        optimizer = self.trainer.optimizer if native.is_deepspeed_enabled else native.optimizer
        self.wrap(optimizer, {"step": self.step_wrapper()})

    # Epochs and iterations

    def _begin_epoch(self, event: Any, *arguments: Any, **options: Any) -> Any:
        self._starting.close()
        control = event(*arguments, **options)
        self._is_after_epoch = False
        if not self.bridge.in_epoch:
            self.bridge.begin_epoch()
        return control

    def _fetch(self, fetch: Any, *arguments: Any) -> tuple[list[Any], Any]:
        if self.bridge.run.is_over:  # the host looks for a stop only after a step
            return [], None
        started = perf_counter()
        window, self._items = fetched = fetch(*arguments)
        self._window = window.copy()
        self.trainer.clock.data_seconds += perf_counter() - started
        return fetched  # type: ignore[no-any-return]

    def _compute_loss(self, compute: Any, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        if more or "return_outputs" in named or self.trainer.mode != "train":
            return compute(model, inputs, *more, **named)
        wants_all = self.bridge.wants_all_outputs
        given = dict(inputs) if wants_all and isinstance(inputs, Mapping) else None
        result = compute(model, inputs, return_outputs=True, **named)
        # Logits that nobody wants must not outlive the forward pass.
        self._outputs = {
            name: it.detach() if isinstance(it, torch.Tensor) else it
            for name, it in named_outputs(result, given).items()
            if name != "loss" and (wants_all or getattr(it, "ndim", None) == 0)
        }
        if not (wants_all or self._outputs):  # a model that gives nothing else is not asked again
            self._with_outputs.close()
        return result[0] if isinstance(result, tuple) else result

    def _look_first(self, compute: Any, model: Any, inputs: Any, *more: Any, **named: Any) -> Any:
        """TRL makes a second forward pass for its outputs, which would draw other dropout."""
        if self.trainer.mode == "train":
            with RandomState(self.engine.random).forked(), self.leaving_no_trace(), torch.no_grad():
                self._compute_loss(compute, model, dict(inputs), *more, **named)
        return compute(model, inputs, *more, **named)

    def _train_on(self, step: Any, model: Any, inputs: Any, items: Any = None) -> Any:
        bridge = self.bridge
        if not bridge.in_iter:
            self._done = 0
            bridge.begin_iter(self._window)
            if bridge.has_stage("before_train_iter"):
                self._window = self.trainer.batches
                if self._items is not None:
                    self._items = private.items_in(self.native, self._window)
        batch, self._done = self._window[self._done], self._done + 1
        is_last = self._done == len(self._window)
        samples = self._examples_in.count(batch, is_latest=is_last)
        loss = step(model, batch, self._items)
        self._record(loss, samples)
        if is_last and bridge.shows_gradients:
            self._unscale()
            self.show_gradients()
        return loss

    def _record(self, share: Any, samples: int) -> None:
        """The host returns a batch's share of the update's loss."""
        count = len(self._window)
        loss = share * count if count > 1 else share
        outputs, self._outputs = {**self._outputs, "loss": loss}, {}
        if self._items is not None:  # then the shares go by the labels that count
            is_of_all = self.native.args.average_tokens_across_devices
            ranks = self.trainer.world_size if is_of_all else 1
            outputs["weight"] = torch.as_tensor(self._items).reshape(-1)[0] / (count * ranks)
        self.bridge.record(outputs, samples)

    def _unscale(self) -> None:
        if self.scaler is not None:  # the host must not unscale them again as it clips
            accelerator = self.native.accelerator
            accelerator.unscale_gradients()
            self._unscaled.enter_context(patched(accelerator, "unscale_gradients", _nothing))

    def _end_iter(self) -> None:
        """Before the host's callbacks, one of which may save."""
        if self.scaler is not None:
            self._unscaled.close()
        self.bridge.end_iter()
        # Our epoch ends with its last iteration, so that an evaluation of that step follows it.
        if self._per_epoch and not self.native.state.epoch % 1:
            self.bridge.end_epoch()

    # Between iterations

    def _after_epoch(self) -> None:
        control, bridge, trainer = self.native.control, self.bridge, self.trainer
        self._is_after_epoch = True
        if bridge.in_epoch and not control.should_training_stop:
            bridge.end_epoch()
        # A stop has had its evaluation, and a pause within an epoch is to have none.
        is_paused = trainer.is_paused and bridge.in_epoch
        if bridge.run.is_over and (bridge.evaluated_step == trainer.step or is_paused):
            control.should_evaluate = False
        if bridge.run.is_over and trainer.step == trainer.resume_step:
            control.should_evaluate = control.should_save = False

    def _after_step(self, act: Any, *arguments: Any, **options: Any) -> None:
        self._is_acting = True
        act(*arguments, **options)
        self._is_acting = False
        control, bridge = self.native.control, self.bridge
        if not self._is_after_epoch:
            # Otherwise the host's evaluation and checkpoint of the epoch are still to come.
            if bridge.in_epoch and not (control.should_training_stop or control.should_epoch_stop):
                bridge.boundary()
            return
        if not control.should_training_stop:
            bridge.boundary(always=True)
        if control.should_training_stop or bridge.run.is_over:
            self.end()  # now, before the host loads its best weights

    def pass_within(self, loop: Callable[[], Any], loader: Any, prefix: str, mode: str) -> Any:
        bridge = self.bridge
        is_nested = bridge.in_iter or bridge.in_pass
        if is_nested or (self._is_starting_again and not bridge.is_serving):
            self.is_deaf = True
            with nullcontext() if is_nested else self.trainers.as_evaluated():
                return loop()
        if mode == "val" and prefix.partition("_")[0] == "eval":
            bridge.note_evaluation()
        return self.run_pass(loop, loader, prefix, mode)

    def end(self) -> None:
        bridge, state = self.bridge, self.native.state
        if not bridge.is_open:
            return
        if not bridge.run.is_over and state.global_step < state.max_steps:
            reason = "transformers' Trainer was told to stop"
            self.trainer.request_stop(reason, pause=self._is_preempted)
        try:
            bridge.close()
        except Exception as error:
            if not is_pruning(error):
                raise
            self.pruning = error
        self.stop()

    # What hooks ask for

    def evaluate(self) -> None:
        native, modes = self.native, self.engine.weights.modes()
        was_training = native.model.training
        self._serve(should_evaluate=True, should_save=False)
        native.model.train(was_training)  # by which TRL chooses the metrics that it logs next
        self.engine.weights.set_modes(modes)
        # A best score without a checkpoint would keep all later ones from being the best.
        is_best = native.state.best_global_step == native.state.global_step
        if is_best and native.args.save_strategy != "best":
            self.trainer.request_checkpoint()

    def will_load_result(self) -> bool:
        native = self.native
        return bool(native.args.load_best_model_at_end and native.state.best_model_checkpoint)

    def checkpoint_path(self) -> str | None:
        return None if self._saved_at == self._place() else self._folder()

    def needs_checkpoint(self, path: str) -> bool:
        best = self.native.state.best_global_step
        return best is not None and path == self._folder(best)

    def _folder(self, step: int | None = None) -> str:
        return str(private.checkpoint_folder(self.native, self._call.get("trial"), step))

    def save(self, path: str) -> None:
        self._serve(should_evaluate=False, should_save=True)

    def _serve(self, **flags: bool) -> None:
        vars(self.native.control).update(flags, should_log=False)
        private.act(self.native, self._act, self._call)

    def _place(self) -> tuple[Any, ...]:
        return self.trainer.step, self.trainer.finished_epochs, self.bridge.evaluated_step

    def _save_checkpoint(self, save: Any, model: Any, trial: Any, *more: Any, **named: Any) -> None:
        """Ours first: the host's last file marks a folder as whole, and then it may upload it."""
        native, trainer, bridge = self.native, self.trainer, self.bridge
        # A callback that saves and stops, as `enable_jit_checkpoint` does on SIGTERM.
        is_callbacks = not (self._is_acting or bridge.is_serving)
        self._is_preempted |= is_callbacks and native.control.should_training_stop
        folder = private.checkpoint_folder(native, trial)
        is_due = (
            not (bridge.in_epoch or self._is_after_epoch or bridge.evaluated_step == trainer.step)
            and native.args.eval_strategy == "epoch"
            and native.args.eval_delay <= (native.state.epoch or 0)
        )
        self._saved_at = self._place()
        state = {**stored_state(self), "evaluation is due": is_due, "place": self._saved_at}
        if native.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(state, partial_file := folder / f"{STATE_FILE}.partial")
            partial_file.replace(folder / STATE_FILE)
        trainer.barrier()
        bridge.run.before_checkpoint(folder)
        trainer.barrier()
        with patched(self, "is_saving", True), bridge.saving():
            save(model, trial, *more, **named)
        trainer.barrier()
        bridge.after_checkpoint(str(folder))


def _first(method: Callable[[], None], event: Any, *arguments: Any, **options: Any) -> Any:
    method()
    return event(*arguments, **options)


def _then(method: Callable[[], None], event: Any, *arguments: Any, **options: Any) -> Any:
    control = event(*arguments, **options)
    method()
    return control


def _nothing(*arguments: Any) -> None:
    return None
