"""One call of Lightning's `fit`.

Callbacks alone cannot replace a batch, act after the validation of a step or surround the
optimizer's step. So for the length of the call this wraps a few methods of its loops.
"""

from __future__ import annotations

import math
from time import perf_counter
from typing import Any

import torch

from hookcore import UnsupportedError
from hookcore._data.random_state import RandomState
from hookcore.backends.torch._hosts.state import loaded_state
from hookcore.backends.torch.lightning import _private as private
from hookcore.backends.torch.lightning._checkpoints import Checkpoints
from hookcore.backends.torch.lightning._data import DataPosition
from hookcore.backends.torch.lightning._names import as_outputs, named_sets, renamed
from hookcore.backends.torch.lightning._passes import LightningHost
from hookcore.backends.torch.lightning._plateaus import Plateaus
from hookcore.checks import warn
from hookcore.hosts import Trainers
from hookcore.tools import signature


class LightningFit(LightningHost):
    def __init__(self, native: Any, trainers: Trainers) -> None:
        super().__init__(native, trainers, is_fit=True)
        self.data = self.bridge.kept("the wrapped loader", lambda: DataPosition(self.engine))
        self.data.reset()
        self.checkpoints, self._plateaus = Checkpoints(self), Plateaus(native)
        self._progress = private.batch_progress(native)
        self._is_automatic = native.lightning_module.automatic_optimization
        self._in_step: dict[str, Any] = {}
        self._of_steps: set[str] = set()
        """The logged names that are among the steps' outputs."""
        self._of_epoch: set[str] = set()
        """Those whose value over the ending epoch the hooks have got."""
        self._window = self._batches = 0
        self._owes_gradients = self._has_loss = False
        self._is_resuming = self._is_validating = self._is_epoch_closing = False
        self._idle_since = perf_counter()

    def begin(self, saved: Any) -> None:
        native, trainer, bridge = self.native, self.trainer, self.bridge
        val_data = private.val_data(native)
        self._measure()
        self._refuse_what_cannot_work(val_data)
        self.scaler = getattr(native.precision_plugin, "scaler", None)
        half = {"16": "fp16", "bf16": "bf16"}
        trainer.precision = half.get(native.precision.split("-")[0], "fp32")
        self.engine.weights.note_wrapper(native.strategy.model)
        self._wrap_the_loops()
        if saved is not None and saved["is torn"]:
            warn(
                "The checkpoint was saved in the middle of an update, whose first batches are "
                "lost, so the run will differ from an uninterrupted one."
            )
        self.checkpoints.take_own_weights(saved)
        epochs, batches = private.position(native)
        steps = native.global_step if self._is_automatic else self._progress.total.processed
        sets = None if val_data is None else named_sets(val_data, "val")
        if sets is not None and private.loaders_of(native, "val")[1]:
            sets = {"val": val_data}
        bridge.open_fit(
            sets if sets is None or list(sets) != ["val"] else sets["val"],
            saved=loaded_state(self, saved),
            position=(steps, epochs, batches // self._window),
            max_epochs=native.max_epochs if native.max_epochs > 0 else None,
            max_iters=native.max_steps if native.max_steps > 0 and self._is_automatic else None,
            iters_per_epoch=self._iters_per_epoch(),
        )
        if bridge.in_epoch and self.data.was_restored and self.data.feed is not None:
            private.go_to(native, trainer.epoch, self.data.feed.position)
        elif (
            trainer.step
            and not bridge.in_epoch
            and private.has_ended_epochs(native, trainer.finished_epochs)
        ):
            private.go_to(native, trainer.finished_epochs, 0)
        self._is_resuming = self.data.was_restored
        if saved is not None and self.data.was_restored:
            self._plateaus.owed = saved.get("plateaus", {})
        is_due = saved is not None and saved["validation is due"]
        bridge.settle(is_evaluation_due=is_due)
        self._plateaus.catch_up(has_evaluated=is_due)
        self._idle_since = perf_counter()

    def _measure(self) -> None:
        self._window, self._batches = (
            self.native.accumulate_grad_batches,
            self.native.num_training_batches,
        )

    def _iters_per_epoch(self) -> int | None:
        return None if math.isinf(self._batches) else -(-self._batches // self._window)

    def _refuse_what_cannot_work(self, val_data: Any) -> None:
        native, trainer, window = self.native, self.trainer, self._window
        if "dataloader_iter" in signature(native.lightning_module.training_step).parameters:
            raise UnsupportedError("Hooks need a training_step that takes a batch, no iterator.")
        if self.data.feed and (self.data.feed.iters_per_epoch or 0) < self._batches < math.inf:
            raise UnsupportedError(
                "A wrapped loader gives its batches once in an epoch, and Lightning would cycle it "
                "beside a longer one. Leave out wrap, or wrap one loader that has all the data."
            )
        if self.bridge.has_stage("before_update"):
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
            every, length = native.val_check_batch, self._batches
            is_by_epoch = every == length and not private.validates_by_the_clock(native)
            carries_over = native.check_val_every_n_epoch is None and length % window > 0
            if not is_by_epoch and (every is None or every % window or carries_over):
                raise UnsupportedError(
                    "Lightning would validate in the middle of an update. Make val_check_interval "
                    f"a multiple of accumulate_grad_batches ({window}), or use EvalHook."
                )

    def _wrap_the_loops(self) -> None:
        native = self.native
        wrappers = [
            (private.batch_step(native), self._train_on),
            (private.after_batch(native), self._after_batch),
            (private.after_epoch(native), self._after_epoch),
            (private.epoch_logged(native), self._epoch_logged),
            (private.validation(native), self._validate),
            (private.skipped_validation(native), self._without_draws),
            ((native, "save_checkpoint"), self._save_checkpoint),
        ]
        if hasattr(native.strategy, "deepspeed_engine"):  # which steps its scheduler too
            wrappers.append(((self.trainer.optimizer, "step"), self.step_wrapper()))
        else:
            # training_step runs within the step and may set the learning rate, so the factors
            # come after it. LBFGS alone reads its rate first.
            is_first = any(isinstance(it, torch.optim.LBFGS) for it in native.optimizers)
            step = self.step_wrapper(begins_step=is_first)
            wrappers.append(((native.strategy, "optimizer_step"), step))
            wrappers += [(private.before_step(native), self._after_closure)] * (not is_first)
        for (owner, method), wrapper in wrappers:
            self.wrap(owner, {method: wrapper})
        self.bridge.patches.enter_context(self.listen(self._in_step, training=True))

    def _after_closure(self, step: Any, *arguments: Any) -> None:
        step(*arguments)
        self.bridge.begin_step()

    def end(self) -> None:
        if self.native.should_stop and not self.bridge.run.is_over:
            self.trainer.request_stop("Lightning was told to stop")
        self.close()

    # Epochs and iterations

    def begin_epoch(self) -> None:
        bridge, trainer, epoch = self.bridge, self.trainer, self.native.current_epoch
        if bridge.in_epoch and epoch > trainer.epoch:
            self._end_epoch()  # Lightning has left out the rest of an epoch that a stop cut short
        if not bridge.in_epoch and epoch >= trainer.finished_epochs:
            self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._measure()
        self.trainer.iters_per_epoch = self._iters_per_epoch()
        self.bridge.begin_epoch()
        self._idle_since = perf_counter()

    def _train_on(self, step: Any, *arguments: Any) -> Any:
        bridge, trainer, given = self.bridge, self.trainer, arguments[-1]
        trainer.clock.data_seconds += perf_counter() - self._idle_since
        count = self._progress.current.ready
        if not bridge.in_iter and (count == 1 or not bridge.in_epoch):
            self._begin_first_iter()
        if is_last := count == self._batches or self._progress.is_last_batch:
            bridge.note_last_batch()
        if bridge.in_iter:
            trainer.batches.append(given["batch"])
        else:
            self._owes_gradients = bridge.shows_gradients
            bridge.begin_iter([given["batch"]])
            given["batch"] = trainer.batches[0]
        result = step(*arguments)
        self._end_batch(result, self.samples_in(given["batch"]))
        if is_last and not bridge.in_iter:
            self._end_epoch()
        return result

    def _begin_first_iter(self) -> None:
        self.begin_epoch()
        if not self.bridge.in_epoch:
            self._begin_epoch()
        self._measure()  # a callback may have changed the accumulation
        self.trainer.iters_per_epoch = self._iters_per_epoch()

    def _end_batch(self, result: Any, samples: int) -> None:
        outputs = result
        if self._in_step:
            outputs = {**as_outputs(self._in_step, training=True), **result}
            self._of_steps.update(self._in_step)
            self._in_step.clear()
        if self._window > 1 and "loss" in result:  # Lightning has divided it
            outputs = {**outputs, "loss": result["loss"] * self._window}
        self.bridge.record(outputs, samples)
        self._has_loss |= "loss" in result
        if self._window > 1 and private.is_accumulating(self.native):
            return
        if self._is_automatic and not self._has_loss:  # training_step has returned None
            self.bridge.count_skipped()
        self._end_iter()

    def _end_iter(self) -> None:
        self.before_optimizer_step()  # the module's own optimizer_step may have made no step
        self._has_loss = False
        self.bridge.end_iter()

    def before_optimizer_step(self, optimizer: Any = None) -> None:
        if not self._owes_gradients:
            return
        self._owes_gradients = False
        if optimizer is not None and self.scaler is not None:
            has_any = any(it.grad is not None for it in self.trainer.model.parameters())
            if has_any and private.scales_by_itself(optimizer):
                self.scaler.unscale_(optimizer)
        self.show_gradients()

    def _end_epoch(self) -> None:
        self._of_epoch = set()
        self.bridge.record_values(self._epochs_values(only_objects=True))
        self._plateaus.ending_epoch = self.trainer.epoch
        self.bridge.end_epoch()
        self.flush_logs()

    # What the module logs outside training_step, or does not average

    def _not_among_outputs(self) -> dict[str, private.Logged]:
        logged = private.all_logged(private.logging_in(self.native, training=True)[0])
        others = {it.name: it for it in logged if it.name not in self._of_steps}
        return dict(renamed(others, training=True))

    def _epochs_values(self, *, only_objects: bool = False) -> dict[str, Any]:
        wanted = {
            name: it
            for name, it in self._not_among_outputs().items()
            if name not in self._of_epoch and not (only_objects and it.is_mean)
        }
        values = _scalars({name: it.over_epoch() for name, it in wanted.items()})
        self._of_epoch.update(name.removeprefix("train/") for name in values)
        return values

    def _epoch_logged(self, step: Any) -> None:
        if self._is_epoch_closing:  # an evaluation calls it too
            self.bridge.after_host_log(self._epochs_values())
        step()

    # Between iterations

    def _after_batch(self, step: Any, *arguments: Any) -> None:
        native, bridge = self.native, self.bridge
        if self._is_resuming:
            self._is_resuming = False
            if private.drop_idle_turn(native):
                return
        self._in_step.clear()
        is_logging = not (bridge.in_iter or self.trainer.step % (native.log_every_n_steps or 1))
        others = self._not_among_outputs() if is_logging else {}
        if values := _scalars({name: it.of_step() for name, it in others.items()}):
            bridge.after_host_log(values)
        step(*arguments)
        # At an epoch's end Lightning has more to do, and resumes well only from after that.
        if bridge.in_epoch and not bridge.in_iter:
            bridge.boundary()
            if is_logging:
                self.flush_logs()
        self._idle_since = perf_counter()

    def _after_epoch(self, step: Any) -> None:
        native, bridge = self.native, self.bridge
        is_cut_short = native.should_stop or 0 < native.max_steps <= native.global_step
        if bridge.in_iter:  # the module has left the epoch, or Lightning has stopped, in a window
            bridge.count_skipped()
            self._end_iter()
        if bridge.in_epoch and not is_cut_short:
            self._end_epoch()
        if self.data.was_restored and self._plateaus.ending_epoch is not None:
            private.end_restart(native)
        self._is_epoch_closing = True
        step()
        self._is_epoch_closing, self._plateaus.ending_epoch = False, None
        self._in_step.clear()
        bridge.boundary(always=True)
        self.flush_logs()

    def _validate(self, run: Any) -> Any:
        self.bridge.hold_modes(self.engine.weights.modes())
        self._is_validating = not self.bridge.is_serving
        try:
            return run()
        finally:
            self.bridge.hold_modes(None)
            self._is_validating, self._idle_since = False, perf_counter()

    def _without_draws(self, step: Any) -> None:
        with RandomState(self.engine.random).forked():
            step()

    # Checkpoints

    def checkpoint_path(self) -> str:
        folder = getattr(self.native.checkpoint_callback, "dirpath", None)
        folder = folder or f"{self.native.default_root_dir}/checkpoints"
        return self.trainer.broadcast(f"{folder}/step-{self.trainer.step:08d}.ckpt")

    def save(self, path: str) -> None:
        self.native.save_checkpoint(path, weights_only=False)

    def _save_checkpoint(self, save: Any, *arguments: Any, **options: Any) -> None:
        started = perf_counter()
        if self._is_epoch_closing and (values := self._epochs_values()):
            self.bridge.after_host_log(values)
        with self.bridge.saving():
            self.checkpoints.write(save, *arguments, **options)
        self._idle_since += perf_counter() - started

    def state_for_checkpoint(self, *, of_all_ranks: bool) -> dict[str, Any]:
        bridge, trainer, total = self.bridge, self.trainer, self._progress.total
        # Lightning saves a step before it validates it, and does not validate it after a resume.
        is_pending = bridge.is_open and total.completed < total.ready
        is_due = is_pending and not bridge.in_iter and private.is_validation_due(self.native)
        return {
            **self.checkpoints.state(of_all_ranks=of_all_ranks),
            "step": self.native.global_step,
            "open epoch": trainer.epoch if bridge.in_epoch and self.data.feed else None,
            "is torn": bridge.in_iter,
            "plateaus": self._plateaus.pending(
                after_batch=(is_pending or self._is_validating) and not bridge.in_iter,
                has_epochs_metrics=self._is_epoch_closing,
            ),
            "validation is due": is_due and bridge.evaluated_step != trainer.step,
        }


def _scalars(values: dict[str, Any]) -> dict[str, Any]:
    return {f"train/{k}": it for k, it in values.items() if it is not None and it.numel() == 1}
