"""One call of Lightning's `fit`, told to a `Driver`.

Callbacks alone cannot replace a batch, act after the validation of a step or surround the
optimizer's step, and Lightning takes some microseconds to call each. So for the length of the call
this wraps a few methods of its loops.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from hookcore import UnsupportedError
from hookcore.backends.torch._hosts.bridge import has_tensor_rate, patched
from hookcore.backends.torch._hosts.hosted import HostedTrainer
from hookcore.backends.torch.lightning import _private as private
from hookcore.backends.torch.lightning._data import DataPosition
from hookcore.backends.torch.lightning._passes import (
    LightningPasses,
    as_outputs,
    named_sets,
    renamed,
)
from hookcore.backends.torch.lightning._plateaus import Plateaus
from hookcore.checks import warn


class LightningFit(LightningPasses):
    def __init__(self, trainer: HostedTrainer, host: Any, data: DataPosition) -> None:
        super().__init__(trainer, host)
        self._data, self._progress = data, private.batch_progress(host)
        self._is_automatic = host.lightning_module.automatic_optimization
        self._in_step: dict[str, Any] = {}
        self._window = self._batches = 0
        self._usual_until = 0
        """The epoch's batches before this one each begin an iteration, and need nothing else."""
        self._may_be_plain = False
        self._rates, self._clock, self._is_due = trainer.rates, trainer.clock, False
        # The rate is noted within the step if it may have changed by the end of the batch.
        is_stock = host.lightning_module.optimizer_step.__module__.endswith(".core.module")
        steady = host.optimizers[: self._is_automatic and is_stock]
        self._optimizer = next((it for it in steady if not has_tensor_rate(it)), None)
        self._in_epoch = self._owes_gradients = self._has_state = self._was_due = False
        self._has_loss = self._is_resuming = self._is_validating = self._is_epoch_closing = False
        self._plateaus = Plateaus(host)
        self._idle_since = perf_counter()

    def begin(self, saved: Any) -> None:
        host, trainer = self.host, self.trainer
        val_data = private.val_data(host)
        self._measure()
        self._refuse_what_cannot_work(val_data)
        trainer.scaler = getattr(host.precision_plugin, "scaler", None)
        trainer.precision = {"16": "fp16", "bf16": "bf16"}.get(host.precision.split("-")[0], "fp32")
        trainer.hosted.weights.note_wrapper(host.strategy.model)
        self._wrap_the_loops()
        if saved is not None and saved["is torn"]:
            warn(
                "The checkpoint was saved in the middle of an update, whose first batches are "
                "lost, so the run will differ from an unbroken one."
            )
        self._was_due = saved is not None and saved["validation is due"]
        epochs, batches = private.position(host)
        steps = host.global_step if self._is_automatic else self._progress.total.processed
        sets = None if val_data is None else named_sets(val_data, "val")
        self.open_fit(
            saved,
            (steps, epochs, batches // self._window),
            sets if sets is None or list(sets) != ["val"] else sets["val"],
            max_epochs=host.max_epochs if host.max_epochs > 0 else None,
            max_iters=host.max_steps if host.max_steps > 0 and self._is_automatic else None,
            iters_per_epoch=self._iters_per_epoch(),
            before_update=self._is_automatic,
        )
        self._in_epoch = trainer.finished_epochs == trainer.epoch and trainer.step > 0
        if self._in_epoch and self._data.was_restored and self._data.feed is not None:
            private.go_to(host, trainer.epoch, self._data.feed.position)
        elif (
            trainer.step
            and not self._in_epoch
            and private.has_ended_epochs(host, trainer.finished_epochs)
        ):
            private.go_to(host, trainer.finished_epochs, 0)
        self._clock, self._is_resuming = trainer.clock, self._data.was_restored
        if self.shows_gradients or trainer.scaler is not None or self._optimizer is None:
            self._surround_step()
        trainer.owes_evaluation |= self._was_due
        if saved is not None and self._data.was_restored:
            self._plateaus.owed = saved.get("plateaus", {})
        self.settle()
        self._plateaus.catch_up(has_evaluated=self._was_due)
        self._was_due = False

    def _measure(self) -> None:
        self._window, self._batches = (
            self.host.accumulate_grad_batches,
            self.host.num_training_batches,
        )

    def _iters_per_epoch(self) -> int | None:
        return None if math.isinf(self._batches) else -(-self._batches // self._window)

    def _refuse_what_cannot_work(self, val_data: Any) -> None:
        host, trainer, window = self.host, self.trainer, self._window
        if "dataloader_iter" in inspect.signature(host.lightning_module.training_step).parameters:
            raise UnsupportedError("Hooks need a training_step that takes a batch, no iterator.")
        if trainer.has_stage("before_update"):
            if not self._is_automatic:
                raise UnsupportedError(
                    "before_update cannot run with automatic_optimization=False, where an "
                    "iteration may make any number of updates."
                )
            if isinstance(trainer.optimizer, torch.optim.LBFGS):
                raise UnsupportedError(
                    "before_update cannot run with LBFGS in Lightning, which finds new gradients "
                    "several times in one update. Use hookcore's Trainer."
                )
        if val_data is not None and window > 1:
            every, length = host.val_check_batch, self._batches
            is_by_epoch = every == length and not private.validates_by_the_clock(host)
            carries_over = host.check_val_every_n_epoch is None and length % window > 0
            if not is_by_epoch and (every is None or every % window or carries_over):
                raise UnsupportedError(
                    "Lightning would validate in the middle of an update. Make val_check_interval "
                    f"a multiple of accumulate_grad_batches ({window}), or use EvalHook."
                )

    def _wrap_the_loops(self) -> None:
        host, enter = self.host, self.patches.enter_context
        wrappers: list[tuple[private.Place, Callable[..., Any]]] = [
            (private.batch_step(host), self._train_on),
            (private.after_batch(host), self._after_batch),
            (private.after_epoch(host), self._after_epoch),
            (private.validation(host), self._validate),
            (private.skipped_validation(host), self._without_draws),
            ((host, "save_checkpoint"), self._save_checkpoint),
        ]
        for place, wrapper in wrappers:
            enter(patched(*place, partial(partial, wrapper)))
        enter(self.listen(self._in_step, training=True))

    def _surround_step(self) -> None:
        """`training_step` runs within the step and may set the rate, so the factors come after."""
        host = self.host
        self.surround_step(host.strategy, "optimizer_step")
        # LBFGS reads its rate first.
        self.has_closure = not any(isinstance(it, torch.optim.LBFGS) for it in host.optimizers)
        if self.has_closure:
            wrap = partial(partial, self._apply_factors_after)
            self.patches.enter_context(patched(*private.before_step(host), wrap))

    def _apply_factors_after(self, step: Any, *arguments: Any) -> None:
        step(*arguments)
        self._rates.apply()

    def end(self) -> None:
        if self.host.should_stop and not self.run.is_over:
            self.trainer.request_stop("Lightning was told to stop")
        self.close()

    # Epochs and iterations

    def begin_epoch(self) -> None:
        trainer, self._usual_until = self.trainer, 0
        if self._in_epoch and self.host.current_epoch > trainer.epoch:
            self._end_epoch()  # Lightning has left out the rest of an epoch that a stop cut short
        if not self._in_epoch and self.host.current_epoch >= trainer.finished_epochs:
            self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._measure()
        self.trainer.iters_per_epoch, self.trainer.rates.used = self._iters_per_epoch(), None
        self.trainer.is_at_last_batch, self._in_epoch = False, True
        self.run.begin_epoch()
        self._idle_since = perf_counter()

    def _train_on(self, step: Any, *arguments: Any) -> Any:
        """Each line here costs a small model a tenth of a percent, so the usual way has few."""
        self._clock.data_seconds += perf_counter() - self._idle_since
        rates, progress = self._rates, self._progress
        is_usual = progress.current.ready < self._usual_until and not progress.is_last_batch
        if not is_usual or self._in_step or rates.factors:
            batch = self._begin_batch(arguments[-1])
        else:
            rates.used, self.in_iter, batch = None, True, arguments[-1]["batch"]
            self.run.begin_iter(batch)
        result = step(*arguments)
        if self._optimizer is not None:
            rates.used = [it.get("lr") for it in self._optimizer.param_groups]
        samples = self.samples_in(batch)
        is_plain = self._may_be_plain and len(result) == 1 and type(samples) is int
        if not is_plain or self._in_step or self._owes_gradients or result["loss"].ndim:
            self._end_batch(result, samples)
        else:
            self.in_iter = False
            self._is_due = self.run.end_plain_iter(result["loss"], samples)
        if self.trainer.is_at_last_batch and not self.in_iter:
            self._end_epoch()
        return result

    def _begin_batch(self, given: dict[str, Any]) -> Any:
        trainer, batch, count = self.trainer, given["batch"], self._progress.current.ready
        is_last = count == self._batches or self._progress.is_last_batch
        if self.in_iter:
            trainer.batches.append(batch)
            trainer.is_at_last_batch = is_last
        else:
            if count == 1 or not self._in_epoch:
                self._begin_first_iter()
            self._rates.used, trainer.is_at_last_batch = None, is_last
            self.in_iter, self._owes_gradients = True, self.shows_gradients
            self.run.begin_iter(batch)
            if self.may_edit_batches:
                batch = given["batch"] = trainer.batches[0]
            if self._rates.factors and not self.surrounds_step:
                self._surround_step()
        self._in_step.clear()
        self._may_be_plain = self._is_automatic and self._window == 1
        is_usual = self._may_be_plain and not (self.shows_gradients or self.may_edit_batches)
        self._usual_until = self._batches if is_usual and not is_last else 0
        return batch

    def _end_batch(self, result: Any, samples: int) -> None:
        outputs = {**as_outputs(self._in_step, training=True), **result}
        if self._window > 1 and "loss" in result:  # Lightning has divided it
            outputs["loss"] = result["loss"] * self._window
        self.run.record(outputs, samples=samples)
        self._has_loss |= "loss" in result
        if self._window > 1 and private.is_accumulating(self.host):
            return
        if self._is_automatic and not self._has_loss:  # training_step has returned None
            self.count_skipped()
        self._end_iter()

    def _begin_first_iter(self) -> None:
        self.begin_epoch()
        if not self._in_epoch:
            self._begin_epoch()
        self._measure()  # a callback may have changed the accumulation
        self.trainer.iters_per_epoch = self._iters_per_epoch()

    def _end_iter(self) -> None:
        if self._owes_gradients:  # the module's own optimizer_step has made no step
            self.show_gradients()
        self.in_iter, self._has_loss, self._is_due = False, False, True
        self.run.end_iter(boundary=False)

    def _end_epoch(self) -> None:
        results = private.logging_in(self.host, training=True)[0]
        logged = renamed({it.name: it for it in private.all_logged(results)}, training=True)
        values = {
            f"train/{k}": self.over_all_ranks(it) for k, it in logged.items() if not it.is_mean
        }
        self.trainer.log_for_host({name: it for name, it in values.items() if it is not None})
        self._in_epoch, self._plateaus.ending_epoch = False, self.trainer.epoch
        self._usual_until = 0
        self.run.end_epoch(boundary=False)
        self.send_logs(now=True)

    def show_gradients(self, optimizer: Any = None) -> None:
        if not self._owes_gradients:
            return
        trainer, self._owes_gradients = self.trainer, False
        if optimizer is not None and trainer.scaler is not None:
            has_any = any(it.grad is not None for it in trainer.model.parameters())
            if has_any and private.scales_by_itself(optimizer):
                trainer.scaler.unscale_(optimizer)
        self.before_update()

    # Between iterations

    def _after_batch(self, step: Any, *arguments: Any) -> None:
        if self._is_resuming:
            self._is_resuming = False
            if private.drop_idle_turn(self.host):
                return
        step(*arguments)
        # At an epoch's end Lightning has more to do, and resumes well only from after that.
        is_due = self._is_due or self._backlog or self.trainer.unsent
        if is_due and self._in_epoch and not self.in_iter:
            self.boundary()
            if self._backlog:
                self.send_logs(now=False)
        self._idle_since = perf_counter()

    def _after_epoch(self, step: Any) -> None:
        host = self.host
        is_cut_short = host.should_stop or 0 < host.max_steps <= host.global_step
        if self.in_iter:  # the module has left the epoch, or Lightning has stopped, in a window
            self.count_skipped()
            self._end_iter()
        if self._in_epoch and not is_cut_short:
            self._end_epoch()
        if self._data.was_restored and self._plateaus.ending_epoch is not None:
            private.end_restart(host)
        self._is_epoch_closing = True
        step()
        self._is_epoch_closing, self._plateaus.ending_epoch = False, None
        if not self.run.is_over and not self.run.boundary() and self.trainer.stop_reason:
            self.stop_host()
        self.boundary()

    def _validate(self, run: Any) -> Any:
        weights = self.trainer.hosted.weights
        weights.training_modes = weights.modes()
        self._is_validating = not self.in_boundary
        try:
            return run()
        finally:
            self._is_validating = False
            weights.training_modes, self._idle_since, self._is_due = None, perf_counter(), True

    def _without_draws(self, step: Any) -> None:
        with self.random.forked():
            step()

    def is_hosts_evaluation_due(self) -> bool:
        return self._was_due

    def evaluate_in_host(self) -> None:
        private.validate(self.host)

    def stop_host(self) -> None:
        self.host.should_stop = True
        for owner, name in private.minimums(self.host):
            self.patches.enter_context(patched(owner, name, lambda _: None))

    def save_in_host(self) -> None:
        host = self.host
        folder = getattr(host.checkpoint_callback, "dirpath", None)
        folder = folder or f"{host.default_root_dir}/checkpoints"
        host.save_checkpoint(f"{folder}/step-{self.trainer.step:08d}.ckpt", weights_only=False)

    def _save_checkpoint(self, save: Any, filepath: Any, *arguments: Any, **options: Any) -> None:
        self._has_state, started = False, perf_counter()
        save(filepath, *arguments, **options)
        if self._has_state:  # not if it holds the weights alone
            self.run.after_checkpoint(Path(filepath))
        self._idle_since, self._is_due = self._idle_since + perf_counter() - started, True

    def state_for_checkpoint(self, *, of_all_ranks: bool) -> dict[str, Any]:
        trainer, self._has_state = self.trainer, True
        # Lightning saves a step before it validates it, and does not validate it after a resume.
        is_pending = self.is_open and self._progress.total.completed < self._progress.total.ready
        is_due = is_pending and not self.in_iter and private.is_validation_due(self.host)
        return {
            **self.state(of_all_ranks=of_all_ranks),
            "step": self.host.global_step,
            "open epoch": trainer.epoch if self._in_epoch and self._data.feed else None,
            "is torn": self.in_iter,
            "plateaus": self._plateaus.pending(
                after_batch=(is_pending or self._is_validating) and not self.in_iter,
                has_epochs_metrics=self._is_epoch_closing,
            ),
            "validation is due": is_due and trainer.evaluated_at != trainer.step,
        }
